import subprocess

import pytest

from monolane import MonolaneError
from monolane.bench.edits import Edit, read_edits
from tests.support.edits import write_edits


def source(lines, mark=""):
    return "".join(f"x{number} = 'é{mark}'\n" for number in range(lines))


def commit(repository, files):
    for name, text in files.items():
        (repository / name).write_text(text)
    author = ["-c", "user.name=A", "-c", "user.email=a@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Change"]):
        subprocess.run(["git", "-C", repository, *arguments], check=True, capture_output=True)


def test_the_newest_edits_are_taken_one_a_commit_and_one_a_file(tmp_path):
    lines = {"a b.py": 70, "b.rs": 150, "c.py": 100, "short.py": 69, "long.py": 151, "notes.md": 100}
    commit(tmp_path, {name: source(count) for name, count in lines.items()})
    with pytest.raises(MonolaneError, match="no commit that changes a source file"):
        read_edits(tmp_path)
    for mark, names in (("1", lines), ("2", ["a b.py", "c.py"]), ("3", ["short.py", "long.py", "notes.md"])):
        commit(tmp_path, {name: source(lines[name], mark) for name in names})
    expected = [Edit("a b.py", source(70, "1"), source(70, "2")), Edit("b.rs", source(150), source(150, "1"))]
    assert (read_edits(tmp_path), read_edits(tmp_path, 1)) == (expected, expected[:1])

    write_edits(expected, path := tmp_path / "edits.jsonl")
    assert (read_edits(path), read_edits(path, 1)) == (expected, expected[:1])


@pytest.mark.parametrize(
    "line", [b"\xff", b"[]", b'{"path": "a", "before": "b"}', b'{"path": 1, "before": 2, "after": 3}']
)
def test_a_bad_line_is_named(tmp_path, line):
    (path := tmp_path / "edits.jsonl").write_bytes(b'{"path": "a", "before": "b", "after": "c"}\n\n' + line)
    with pytest.raises(MonolaneError, match="line 3 of"):
        read_edits(path)


def test_a_folder_without_a_history_is_refused(tmp_path):
    with pytest.raises(MonolaneError, match="git cannot read the history"):
        read_edits(tmp_path)
