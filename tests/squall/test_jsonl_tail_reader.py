"""The reader with which a launcher follows the monitor's logs."""

from pathlib import Path

from squall.run_directory.jsonl import JsonlTailReader, truncate_corrupt_tail


def test_tail_reader_returns_lines_appended_after_a_corrupt_tail_is_truncated():
    (log_path := Path("metrics.jsonl")).write_bytes(b'{"steps": 1}\n\0\0\0\n{"ste')
    reader = JsonlTailReader(log_path)
    assert truncate_corrupt_tail(log_path) == {"steps": 1}
    with log_path.open("a") as file:
        file.write('{"steps": 2}\n')
    assert reader.read_new_lines() == [{"steps": 2}]
