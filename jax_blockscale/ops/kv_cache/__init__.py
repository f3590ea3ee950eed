"""This package has the quantized KV cache.

Start at `cache.py`, which has `KVCache`. `append.py` adds tokens, `paging.py` changes lengths and pages, and both write
through `scatter.py`. The rules for which tokens a cache holds are in `problems/kv_store.py`.
"""
