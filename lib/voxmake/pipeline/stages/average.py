import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import load_file

from voxmake.config.bundle import RESOLVED_CONFIG_FILE, SETTINGS_FILE, WEIGHTS_FILE, BundleSettings
from voxmake.config.data import TextSettings
from voxmake.config.model import ModelSettings, PretrainedSettings
from voxmake.config.resolved import read_resolved_config
from voxmake.config.training import AverageSettings
from voxmake.data.manifest import read_phonemizer_description
from voxmake.models.bundle import Bundle
from voxmake.models.nn.asr_model import AsrModel
from voxmake.pipeline.stages._deleted_runs import copy_averaged_output, list_run_outputs
from voxmake.pipeline.stages._model import resolve_model_settings
from voxmake.text.tokenizer import Tokenizer
from voxmake.text.whisper_tokenizer import load_tokenizer
from voxmake.training.checkpoint import CheckpointManager
from voxmake.training.run_files import EPOCHS_FILE, RUN_NAME_FILE
from voxmake.utils.errors import UserError

log = logging.getLogger(__name__)


def run(
    train_output: Path,
    tokenizer: Path,
    pretrained: list[Path],
    upstream: list[Path],
    manifest: Path,
    runs_directory: Path,
    model: ModelSettings | PretrainedSettings,
    text: TextSettings,
    criterion: str,
    average: AverageSettings,
    output_directory: Path,
    other_criteria: Sequence[str] = (),
    may_choose_frontend: bool = False,
) -> None:
    """Average the best epochs' weights into a bundle, with a `by-<criterion>` bundle for each other one.

    A stored output that was hashed without `may_choose_frontend` can have the wrong hop in its settings.
    """
    parameters = dict(locals())
    run_name = (train_output / RUN_NAME_FILE).read_text()
    checkpoints = CheckpointManager(runs_directory / run_name)
    state = checkpoints.read_final_state()
    if not state:
        run_outputs = list_run_outputs("train", run_name)
        variants = (parameters, parameters | {"may_choose_frontend": False})
        if not any(
            copy_averaged_output("average", run_outputs, variant, output_directory) for variant in variants
        ):
            raise UserError(
                f"The checkpoints in {checkpoints.directory} are missing. Restore them, "
                f"or delete {' and '.join(map(str, run_outputs))} to retrain."
            )
        if resolved := read_resolved_config(output_directory):
            for path in output_directory.rglob(SETTINGS_FILE):
                stored = BundleSettings.read(path.parent)
                stored.model_copy(update={"model": resolved.model}).write(path.parent)
        return
    model = resolve_model_settings(model, pretrained, upstream)
    if resolved := read_resolved_config(checkpoints.directory):
        model = resolved.model
        shutil.copy(checkpoints.directory / RESOLVED_CONFIG_FILE, output_directory)
    settings = BundleSettings(text=text, phonemes=read_phonemizer_description(manifest), model=model)
    bundle = _create_bundle(settings, load_tokenizer(tokenizer), pretrained, upstream)
    main_criterion = average.criterion or criterion
    for criterion_name in dict.fromkeys((criterion, *other_criteria)):
        epochs = sorted(result.epoch for result in state.get_best_epochs(criterion_name, average.best))
        log.info("Averaging epochs %s, chosen by %s.", ", ".join(map(str, epochs)), criterion_name)
        bundle.model.load_checkpoint_state(checkpoints.average_weights(epochs))
        is_main = criterion_name == main_criterion
        bundle_directory = output_directory if is_main else output_directory / f"by-{criterion_name}"
        bundle_directory.mkdir(exist_ok=True)
        bundle.save(bundle_directory)
    shutil.copy(train_output / EPOCHS_FILE, output_directory)


def _create_bundle(
    settings: BundleSettings, tokenizer: Tokenizer, pretrained: list[Path], upstream: list[Path]
) -> Bundle:
    """Return a bundle with the weights of its frozen upstream, which checkpoints do not contain."""
    model = AsrModel(settings.model, len(tokenizer))
    for directory in upstream:
        model.load_upstream(load_file(directory / WEIGHTS_FILE))
    if pretrained and model.upstream:
        model.upstream = Bundle.load(pretrained[0]).model.upstream
    return Bundle(settings, tokenizer, model)
