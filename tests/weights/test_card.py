from pathlib import Path

from tests.data.layouts import write
from tests.helpers import succeed


def test_a_users_text_in_a_card_is_neither_html_nor_markdown():
    write("a.png b.png", {"metadata.csv": "file,label\na.png,<script>x\nb.png,![a|b](c)\n"})
    succeed("train --recipe tiny --data data --class-conditional --steps 1 --num-samples 0 --out run")
    succeed("export run --out exported")
    card = Path("exported/README.md").read_text()
    assert "&lt;script&gt;x" in card and r"!\[a\|b\](c)" in card and "<" not in card
