from pathlib import Path

from pipelines.schemas import texts

for name, text in texts().items():
    Path(__file__).with_name(name).write_text(text, encoding="utf-8")
