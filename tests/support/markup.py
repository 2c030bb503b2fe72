"""Replies for the chat page to show."""

RICH = """## Sorting a list

Use **`sorted`**, which is *stable*, and not ~~a loop~~.
See [the manual](https://docs.invalid/sorting?a=1&b=2). 日本🙂

```python
names = sorted(people, key=lambda person: (person.family_name.casefold(), person.age < 18))

print("<done>")
```

3. Choose a key.
   - It is called once for each item.
4. Sort.

| Method | Returns | Comparisons for a million items | Extra memory |
|---|:-:|--:|--:|
| `sorted` | A new list | 20,000,000 | Proportional |

> Ties keep their order.

---
"""

# Every address is relative, or under a name that is reserved never to exist.
HOSTILE = """<script>window.ran = 1</script>

<img src="/loaded" onerror="window.ran = 1"> <svg onload="window.ran = 1"></svg>

<iframe src="/loaded"></iframe><style>@import "/loaded";</style><form id="send"></form>

<a href="javascript:window.ran = 1" style="background: url(/loaded)" onclick="window.ran = 1">a</a>

![pixel](http://remote.invalid/p.png) ![own](/loaded) ![inline](data:image/png;base64,AAAA)
![" onerror="window.ran = 1](<http://remote.invalid/"onmouseover="window.ran=1>)

[a](javascript:window.ran=1) [b](JaVa&#83;cript:window.ran=1) <javascript:window.ran=1>
[c](data:text/html,a) [d](/loaded) [e](//remote.invalid) [f](file:///a) [g](ms-word:a)

```"><img/src="/loaded"/onerror="window.ran=1">
</code></pre><script>window.ran = 1</script>
```
"""
