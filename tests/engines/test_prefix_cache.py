from tailrace.engines.prefix_cache import PrefixCache, Snapshot


def make_snapshot(prompt, reply="", *, trimmable=True, salt=""):
    text = prompt + reply
    return Snapshot(text, len(text), text.encode(), len(prompt), trimmable, salt)


def make_cache(*snapshots, max_bytes=100):
    cache = PrefixCache(max_bytes)
    for item in snapshots:
        cache.store_snapshot(item)
    return cache


def find_state(cache, text, salt=""):
    match = cache.find_snapshot(text.encode(), salt)
    return match and (match[0].state, match[1])


def test_longest_common_prefix_is_selected():
    cache = make_cache(make_snapshot("sys main"), make_snapshot("sys side"))
    assert find_state(cache, "sys made") == ("sys main", 6)
    assert find_state(cache, "other") is None


def test_untrimmable_snapshot_requires_full_match():
    cache = make_cache(make_snapshot("one", trimmable=False), make_snapshot("one two", trimmable=False))
    assert find_state(cache, "one two three") == ("one two", 7)
    assert find_state(cache, "one twice") == ("one", 3)
    assert find_state(cache, "on") is None


def test_later_turn_replaces_earlier_despite_rewritten_reply():
    cache = make_cache(make_snapshot("ask ", "{a: 1}"), make_snapshot("ask {a:1} again"))
    assert cache.size == len("ask {a:1} again")


def test_least_recently_used_snapshot_is_evicted():
    cache = make_cache(make_snapshot("aaaa"), make_snapshot("bbbb"), max_bytes=10)
    find_state(cache, "aaaa")
    cache.store_snapshot(make_snapshot("cccc"))
    assert [bool(find_state(cache, letter)) for letter in "abc"] == [True, False, True]


def test_oversized_snapshot_evicts_nothing():
    assert find_state(make_cache(make_snapshot("aa"), make_snapshot("a" * 11), max_bytes=10), "aaaa") == ("aa", 2)


def test_salts_isolate_snapshots():
    cache = make_cache(make_snapshot("secret", salt="one"), make_snapshot("secret", salt="two"))
    assert find_state(cache, "secret") is None
    assert find_state(cache, "secret", "one") == ("secret", 6)


def test_pinned_snapshot_is_never_evicted():
    pinned = make_snapshot("aaaa")
    cache = make_cache(pinned, make_snapshot("bbbb"), max_bytes=10)
    cache.store_snapshot(make_snapshot("cccc"), pinned=[pinned])
    cache.store_snapshot(make_snapshot("d" * 7), pinned=[pinned])
    assert [bool(find_state(cache, letter)) for letter in "abcd"] == [True, False, True, False]


def test_oversized_snapshot_warns_again_only_when_size_doubles(caplog):
    make_cache(*(make_snapshot("a" * length) for length in (10, 11, 12, 21, 22)), max_bytes=10)
    assert [message.split()[3] for message in caplog.messages] == ["11", "22"]
    assert "--prefix-cache-gib 1 or more" in caplog.messages[0]


def test_disabled_cache_logs_no_warning(caplog):
    make_cache(make_snapshot("a"), max_bytes=0)
    assert not caplog.messages
