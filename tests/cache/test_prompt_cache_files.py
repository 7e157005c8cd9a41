"""The prompt cache's files stay private and bounded, and no trouble with them changes or stalls an answer."""

import errno
import gc
import os
import stat
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import engines
import pytest
from engines import GREEDY, assert_follows, await_saved, finished, in_each_mode, random_tokens, scheduler_of

from sluice.cache import disk_folder, disk_prefixes
from sluice.cache.disk_folder import HEADER_BYTES, DiskFolder, open_root
from sluice.cache.disk_prefixes import RECENT_ENDS, DiskPrefixes
from sluice.cache.keys import PrefixKey
from sluice.cache.pieces import StateLayout
from sluice.engine import prompt_cache

PROMPT = random_tokens(330)
PAGE = 1000  # the bytes of a page's file, where there is no model
FULL, HYBRID = (StateLayout((PAGE - HEADER_BYTES,), (0,), state) for state in (0, 3000))


@pytest.fixture
def load(load, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_prefixes, "BATCH_BYTES", 100_000)
    return lambda *given, **settings: load(*given, prompt_cache=tmp_path, **settings)


def ask(engine, prompt, count=5):
    answer = finished(engine.stream(prompt, max_tokens=count, **GREEDY))
    await_saved(engine)
    return answer


def stored_bytes(folder):
    return sum(file.stat().st_size for file in folder.rglob("*-*-*.kv"))


def store(folder, pages, layout=FULL, model=b"model"):
    return DiskPrefixes(open_root(str(folder)), model, layout, pages * PAGE)


def save(disk, key):
    def fill(batch):
        for content in batch.values():
            content[:] = 1
        return len(batch)

    return disk.save(key, fill, resumable=True)


def key_of(pages, seed=0):
    return PrefixKey.of(random_tokens(64 * pages, seed))


def test_the_least_recently_used_go_first_whatever_their_model_and_from_their_end(tmp_path):
    one, other = store(tmp_path, 20), store(tmp_path, 20, model=b"other")
    keys = [key_of(8, seed) for seed in range(3)]
    for disk, key in ((one, keys[0]), (other, keys[1]), (one, keys[0]), (one, keys[2])):
        assert save(disk, key) and stored_bytes(tmp_path) <= 20 * PAGE
    assert [disk.longest(key, 1) // 64 for disk, key in zip((one, other, one), keys, strict=True)] == [
        8,
        2,
        8,
    ]


def test_of_a_prefix_beyond_the_limit_only_what_is_of_use_is_kept(tmp_path):
    full, hybrid = store(tmp_path, 5), store(tmp_path, 5, HYBRID)
    assert not save(full, key_of(8)) and not save(hybrid, key_of(3))
    assert (full.longest(key_of(8), 1), stored_bytes(tmp_path)) == (5 * 64, 5 * PAGE)


def test_a_conversations_old_states_go_before_another_conversation(tmp_path):
    disk, other, long = store(tmp_path, 75, HYBRID), key_of(2, 1), key_of(30)
    save(disk, other)
    for turn in range(1, 31):
        save(disk, long.head(64 * turn))
    assert disk.longest(other, 1) == len(other)
    kept = [turn for turn in range(1, 31) if disk.longest(long.head(64 * turn), 64 * turn)]
    assert {1, *range(30 - RECENT_ENDS, 31)} <= set(kept) and len(kept) < 15


def test_writers_that_share_a_folder_keep_to_its_limit(tmp_path):
    def work(number):
        disk = store(tmp_path, 30, model=bytes([number]))
        return [save(disk, key_of(4, seed)) for seed in range(10)]

    with ThreadPoolExecutor(3) as pool:
        assert all(map(all, pool.map(work, range(3))))
    assert 20 * PAGE <= stored_bytes(tmp_path) <= 30 * PAGE


@pytest.mark.parametrize("size", [b"", b"-99999", b"\xff", b"0"])
def test_only_our_own_files_are_evicted_even_if_the_count_is_wrong(tmp_path, size):
    save(disk := store(tmp_path, 8), key_of(8))
    root, (entry, *_) = disk.folder.root, tmp_path.rglob("*.kv")
    (tmp_path / "elsewhere").mkdir()
    (root / ("0" * 32)).symlink_to(tmp_path / "elsewhere")
    foreign = [
        tmp_path / "draft",
        root / "notes",
        entry.with_name("mine.kv"),
        tmp_path / "elsewhere" / entry.name,
    ]
    for file in foreign:
        file.touch()
        os.utime(file, (0, 0))
    (root / "size").write_bytes(size)
    save(store(tmp_path, 4, model=b"other"), key_of(4))
    assert all(file.exists() for file in foreign) and stored_bytes(tmp_path) == 4 * PAGE


def test_all_is_private_and_the_users_own_folder_is_left_as_it_is(tmp_path):
    tmp_path.chmod(0o755)
    usual = os.umask(0)
    try:
        for folder in (tmp_path, tmp_path / "new"):
            save(store(folder, 8), key_of(2))
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)} and stat.S_IMODE(tmp_path.stat().st_mode) == 0o755


def test_a_file_is_its_header_and_then_its_content(tmp_path):
    """The checksum is CRC-32's published check value."""
    name = f"64-0-{'0' * 32}.kv"
    DiskFolder(tmp_path, "model", PAGE).write({name: memoryview(b"123456789")}, 0, ())
    header = f"sluice prompt cache 1\n{name}\ncbf43926\n".encode()
    assert (tmp_path / "model" / name).read_bytes() == header.ljust(128, b"\0") + b"123456789"


@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_a_turn_writes_only_what_it_adds(load, tmp_path, variant):
    engine, prompt = load("cpu", variant), random_tokens(600)
    answer = ask(engine, prompt)
    before = {file: file.stat().st_ino for file in tmp_path.rglob("*.kv")}
    ask(engine, [*prompt, *answer.token_ids, *random_tokens(70)])
    added = [int(file.name.split("-")[0]) for file in tmp_path.rglob("*.kv") if file not in before]
    assert added and min(added) > 600 and all(file.stat().st_ino == inode for file, inode in before.items())


DAMAGE = {
    "flipped": lambda content, other: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:],
    "truncated": lambda content, other: content[:-1],
    "longer": lambda content, other: content + b"\0",
    "empty": lambda content, other: b"",
    "later version": lambda content, other: content.replace(b"cache 1", b"cache 2", 1),
    "another entry": lambda content, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_page_is_a_miss_from_there_on_and_is_written_anew(load, oracle, tmp_path, damage):
    ask(load("cpu"), PROMPT)
    (file,), (other,) = tmp_path.rglob("192-0-*"), tmp_path.rglob("64-0-*")
    file.write_bytes(DAMAGE[damage](file.read_bytes(), other.read_bytes()))
    for cached in (128, 320):
        answer = ask(load("cpu"), PROMPT)
        assert answer.cached_tokens == cached
        assert_follows(oracle, PROMPT, answer.token_ids)


@in_each_mode
@pytest.mark.parametrize("variant", ["sliding", "qwen3_5"])
def test_an_end_that_can_be_neither_read_nor_removed_is_a_miss(load, tiny_pair, tmp_path, mode, variant):
    prompt = [*PROMPT, *ask(load(mode, variant), PROMPT).token_ids, 7]
    for file in list(tmp_path.rglob("*-end-*")):
        file.unlink()
        file.mkdir()
    answer = ask(load(mode, variant), prompt)
    assert answer.cached_tokens <= 320
    assert_follows(tiny_pair(variant)[1], prompt, answer.token_ids)


def test_a_full_disk_is_one_warning_and_writing_goes_on_once_there_is_room(
    load, oracle, tmp_path, monkeypatch
):
    write = disk_folder._write_private

    def fail(path, *parts):
        write(path, parts[0][:1])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    engine = load("cpu")
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left") as caught:
        patch.setattr(disk_folder, "_write_private", fail)
        for prompt in (PROMPT, random_tokens(200)):
            assert_follows(oracle, prompt, ask(engine, prompt).token_ids)
    assert len(caught) == 1 and not stored_bytes(tmp_path)
    ask(engine, PROMPT)
    assert ask(load("cpu"), PROMPT).cached_tokens == 320


def test_a_limit_below_one_conversation_is_a_warning(load, tmp_path):
    with pytest.warns(RuntimeWarning, match="raise --prompt-cache-size") as caught:
        ask(load("cpu", prompt_cache_size="100k"), PROMPT)
    assert len(caught) == 1 and 0 < stored_bytes(tmp_path) <= 100 << 10


@pytest.fixture
def stall(monkeypatch):
    """Makes a method of the folder hang where its arguments name a file, and gives an event for that."""
    reached, released = threading.Event(), threading.Event()

    def stall(method, name=""):
        usual = getattr(DiskFolder, method)

        def hang(self, *given):
            if name in str(given):
                reached.set()
                released.wait()
            return usual(self, *given)

        monkeypatch.setattr(DiskFolder, method, hang)
        return reached, released

    yield stall
    released.set()


@in_each_mode
@pytest.mark.parametrize("ending", ["resumed", "cancelled", "preempted"])
@pytest.mark.parametrize("variant", ["llama3", "qwen3_5"])
def test_others_decode_while_a_read_hangs(load, tiny_pair, stall, mode, variant, ending):
    ask(load(mode, variant), PROMPT)
    engine, (reached, released) = load(mode, variant, context=512, cache_ram=0), stall("read", "320-0")
    with engines.paused(engine):
        other = engine.stream([1, 2, 3], max_tokens=450 if ending == "preempted" else 20, **GREEDY)
        waiting = engine.stream(PROMPT, max_tokens=5, **GREEDY)
    assert_follows(tiny_pair(variant)[1], [1, 2, 3], finished(other).token_ids)
    assert reached.wait(60) and waiting.finish_reason is None
    assert bool(engine.status().preemptions) == (ending == "preempted")
    if ending == "cancelled":
        waiting.cancel()
        assert finished(waiting).finish_reason == "cancelled"
        waiting = engine.stream(PROMPT, max_tokens=5, **GREEDY)
    released.set()
    assert finished(waiting).cached_tokens >= 320
    assert_follows(tiny_pair(variant)[1], PROMPT, waiting.token_ids)


@in_each_mode
def test_a_write_that_hangs_holds_up_neither_answers_nor_closing(
    tiny_pair, tmp_path, stall, monkeypatch, mode
):
    monkeypatch.setattr(prompt_cache, "CLOSE_SECONDS", 0.01)
    monkeypatch.setattr(prompt_cache, "PATIENCE_SECONDS", 0.01)
    (reached, _), (model, oracle) = stall("write"), tiny_pair("llama3")
    engine = engines.load(model, mode, context=512, cache_ram=0, prompt_cache=tmp_path)
    for prompt in (PROMPT, random_tokens(400)):
        assert_follows(oracle, prompt, finished(engine.stream(prompt, max_tokens=5, **GREEDY)).token_ids)
        assert reached.wait(60)
    storage = weakref.ref(scheduler_of(engine)._memory.cache.pool._storage)
    gc.disable()
    try:
        with pytest.warns(RuntimeWarning, match="not all saved"):
            engine.close()
        assert storage() is None
    finally:
        gc.enable()


@in_each_mode
def test_state_from_a_step_whose_weights_failed_to_arrive_is_not_saved(load, tmp_path, mode):
    engine = load(mode)
    engine._loaded.loop._runner.take_read_failure = lambda: "the drive is gone"
    answer = engine.stream(PROMPT, max_tokens=5)
    with pytest.raises(Exception, match="the drive is gone"):
        answer.wait()
    await_saved(engine)
    assert not stored_bytes(tmp_path)
