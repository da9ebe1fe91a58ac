from tailrace.lru_cache import ThreadSafeLruCache


def test_least_recently_used_entry_is_evicted():
    cache = ThreadSafeLruCache(max_bytes=25_000)
    cache.put("a", "", 10_000)
    cache.put("b", "second", 10_000)
    cache.get("a")
    cache.put("c", "third", 10_000)
    assert [cache.get(key) for key in "abc"] == ["", None, "third"]


def test_oversized_value_removes_only_its_own_key():
    cache = ThreadSafeLruCache(max_bytes=25_000)
    cache.put("a", "stale", 10)
    cache.put("b", "second", 10)
    cache.put("a", "oversized", 25_000)
    assert [cache.get(key) for key in "ab"] == [None, "second"]


def test_peek_does_not_delay_eviction():
    cache = ThreadSafeLruCache(25_000)
    cache.put("old", 1, 10_000)
    cache.put("recent", 2, 10_000)
    assert cache.peek("old") == 1
    cache.put("new", 3, 10_000)
    assert [cache.peek(key) for key in ("old", "recent", "new")] == [None, 2, 3]
