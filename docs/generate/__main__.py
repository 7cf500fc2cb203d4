from pathlib import Path

from docs.generate import pages

for file, page in pages().items():
    Path(__file__).parent.with_name(file).write_text(page, encoding="utf-8")
