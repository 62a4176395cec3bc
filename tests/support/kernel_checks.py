"""Compares the Triton kernels with PyTorch. As a script, it runs on a CPU in Triton's interpreter."""

import torch
import torch.nn.functional as F
from voxmake.models.nn.kernels import checks
from voxmake.models.nn.kernels.relative_attention import attend_relative_fused
from voxmake.training.ctc_kernel import compute_ctc_losses, passes_check
from voxmake.training.log_softmax_kernel import select_log_probs


def check_ctc_kernel(device, frame_count, label_count):
    assert passes_check(torch.device(device))
    torch.manual_seed(0)
    # Three labels only, so repeats are common. Row 1 is empty, and row 2's labels do not fit.
    labels = torch.randint(1, 4, (6, label_count))
    frames = torch.tensor([frame_count, 1, 2, 1, frame_count - 1, frame_count // 2])
    lengths = torch.tensor([label_count, 0, 3, 1, 2, label_count // 3])
    logits = 3 * torch.randn(6, frame_count, 5)
    expected_logits, actual_logits = logits.double().requires_grad_(), logits.to(device).requires_grad_()
    expected = F.ctc_loss(
        expected_logits.log_softmax(-1).transpose(0, 1), labels, frames, lengths, reduction="none"
    )
    actual = compute_ctc_losses(actual_logits, labels.to(device), frames.to(device), lengths.to(device)).cpu()
    torch.testing.assert_close(actual, expected.float(), atol=1e-3, rtol=1e-5)
    is_feasible = expected.isfinite()
    assert is_feasible.tolist() == [True, True, False, True, True, True]
    for losses in (expected, actual):
        (losses * torch.arange(1, 7) / 6)[is_feasible].sum().backward()
    torch.testing.assert_close(
        actual_logits.grad.cpu()[is_feasible],
        expected_logits.grad.float()[is_feasible],
        atol=1e-5 * frame_count,
        rtol=0,
    )


def check_selected_log_probs(device):
    """With repeated tokens, and a vocabulary that is padded with -inf."""
    torch.manual_seed(0)
    logits = F.pad(3 * torch.randn(2, 3, 50, device=device), (0, 14), value=-torch.inf).requires_grad_()
    tokens = torch.tensor([[0, 4, 0, 4, 49], [0, 1, 0, 2, 0]], device=device)
    actual = select_log_probs(logits, tokens)
    expected = logits.log_softmax(-1).gather(2, tokens[:, None].expand(-1, 3, -1))
    output_gradient = torch.randn_like(expected)
    gradients = [torch.autograd.grad(output, logits, output_gradient)[0] for output in (actual, expected)]
    torch.testing.assert_close((actual, gradients[0]), (expected, gradients[1]))


def check_attention_dropout(device, dtype):
    """With identity values and an identity output gradient, both passes show their attention weights."""
    torch.manual_seed(0)
    size, lengths = 64, torch.tensor([64, 64], device=device)
    queries = torch.zeros(2, 1, size, size, device=device, dtype=dtype)
    offsets = queries.new_zeros(1, 1, 2 * size - 1, size)
    identity = torch.eye(size, device=device, dtype=dtype).expand_as(queries)
    values = identity.clone().requires_grad_()
    weights = attend_relative_fused(queries, queries, queries, values, offsets, lengths, 0.25)
    weights.backward(identity[:, 0])
    torch.testing.assert_close(values.grad[:, 0].mT, weights)
    assert abs((weights == 0).float().mean() - 0.25) < 0.02
    assert abs(weights.sum(-1).mean() - 1) < 0.03
    assert not torch.equal(weights[0], weights[1])


if __name__ == "__main__":
    cpu = torch.device("cpu")
    check_ctc_kernel(cpu, 20, 6)
    check_selected_log_probs(cpu)
    checks.check_depthwise_conv(cpu, torch.float32, 5, 7, lengths=(66, 33, 1))
    checks.check_first_conv(cpu, torch.float32, 20, 20)
    checks.check_relative_attention(cpu, torch.float32, 2, 10)
    check_attention_dropout(cpu, torch.float32)
