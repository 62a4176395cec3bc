# conda env create -f envs/voxmake.yaml && conda activate voxmake
# The demos and phonemes also need eSpeak NG, from the system's packages.
name: voxmake
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - ffmpeg
  - pip
  - pip:
      - ffmpeg-python==0.2.0
      - filelock==4.7.0
      - huggingface-hub==2.9.0
      - hypothesis==6.179.0
      - jinja2==3.1.6
      - jiwer==4.0.0
      - langcodes==3.5.2
      - matplotlib==3.11.2
      - numpy==2.4.6
      - openpyxl==3.1.5
      - pandas==3.1.2
      - phonemizer==3.6.0
      - playwright==1.66.1
      - protobuf==7.37.1
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - pytest==9.2.0
      - pytest-xdist==3.9.0
      - python-calamine==0.12.0
      - pyyaml==6.0.5
      - rapidfuzz==4.1.0
      - regex==2027.1.3
      - requests==2.34.2
      - sacrebleu==2.6.0
      - safetensors==0.8.0
      - sentencepiece==0.2.3
      - snakemake==9.27.2
      - snakemake-executor-plugin-slurm==2.8.0
      - soundfile==0.14.0
      - tabulate==0.10.0
      - tensorboard==2.22.0
      - torch==2.14.1
      - torchaudio==2.11.1
      - tqdm==4.70.2
      - transformers==5.27.1
      - trustme==1.2.1
      - typer==0.37.1
      - wcwidth==0.9.7
