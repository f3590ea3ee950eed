"""This package holds the data types that the operations, the reference and the back ends share.

groups.py describes grouped matmuls. attention.py describes an attention call, and kv_store.py and kv_pages.py the KV
cache that it may read.
"""
