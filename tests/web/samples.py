"""Markdown as models write it, and text that would be slow or harmful in a careless renderer."""

USUAL = [
    "# One\n## Two *it*\n###### Six\n#hashtag\n\n---\n\ntext",
    "**bold** *it* __b__ _i_ ***both*** ~~gone~~ **a *b* c** *a **b** c* **x:** y *a**b**c*",
    "snake_case_name a * b * c **open _ `a*b*c` `` a`b `` \\*not\\* 2 < 3 & <b>4</b> `lone",
    "- a\n- b\n  - c\n    - d\n  - e\n\n  more of b\n- f\nlazy\n\nafter",
    "1. a\n\n   ```py\n   x = 1\n\n   # no heading\n   ```\n2. b\n   - c\n\n* d\n+ e",
    "Steps:\n1. **One**: a\n\t- tab\n2. Two",
    "> a\n> > b\n>\n> - c\n\nd",
    "````md\n```js\ninner\n```\n````\n~~~\n**raw**\n~~~\n```\nnever closed",
    "Text\n\n| a | b |\n|:--|--:|\n| `x\\|y` | **z** |\n\nc | d\n--|--\n1 | 2",
    '[a *b*](https://a.invalid/x_(y) "t") <https://b.invalid> [c] [d](mailto:e@f.invalid)',
    "a\r\n\r\n- b\r\n- c\r\n",
]

HARMFUL = """\
<script>window.ran = 1</script> <img src=/loaded onerror="window.ran = 1">
<style>body { display: none }</style> <iframe src=/loaded></iframe>

![a picture](https://pictures.invalid/loaded.png) [one](javascript:window.ran=1)
[two](data:text/html,x) [three](/admin/keys) [four](//a.invalid) [five]( JAVASCRIPT:x)

```"><img src=/loaded>
</code></pre><script>window.ran = 1</script>
```
"""

# Each is a start, a piece to repeat, and an end.
SLOW = [
    *(("", piece, "") for piece in ["*a ", "**a *b ", "a* ", "_a_b", "[", "[a](", '[a](b "', "]"]),
    *(("", piece, "x") for piece in ["> ", "- ", "1. ", "`a``b", "<http://a", "http://a(", "\\"]),
    *(("", piece, "x") for piece in ["`", " ", "-", "#", "|", "\n", "a|\n", "*", "~"]),
    *(("", piece, "x") for piece in ["$", "$a ", "\\(", "\\[\n", "$$a\n", "```a\n```b\n```\n"]),
    ("a|b\n-|-\n", "`|$a ", ""),
    ("http://a", ".", ""),
    ("a|b\n-|", "-|", "\n" + "x|\n" * 2000),
    ("```js\n", "/* '\\", ""),
    ("```py\n", '"" "\\', ""),
    ("# ", " ", ""),
    ("-", " -", "x"),
]
