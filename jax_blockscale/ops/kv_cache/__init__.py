"""This package has the quantized KV cache, and the pool of pages that a server manages itself.

Start at `cache.py`, which has `KVCache`, or `pool.py`, which has `KVPool`. `arrays.py` is what the two share.
`append.py` adds tokens to a cache, `encode.py` turns tokens into leaves, `paging.py` changes lengths and pages, and all
write through `scatter.py`. The rules for which tokens a cache holds are in `problems/kv_store.py`.
"""
