"""A table in a folder or glob of parts."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedkg.errors import InputError
from fedkg.task.data_folder import silo_files
from fedkg.task.registry import get_task
from fedkg.tasks.poi.data.tables import read
from fedkg_silo.intake import stamp_of
from fedkg_silo.registry import Dataset

TIME = "2025-06-01T10:00:00Z"
HEADER = "user,poi,time,category\n"


def rows(table):
    return list(zip(table.users[table.user], table.place_ids[table.place], strict=True))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "silos/visits [old]").mkdir(parents=True)
    (folder / "part-0.csv").write_text(f"{HEADER}1,x,{TIME},bar")
    (folder / "part-1.csv.gz").write_bytes(
        gzip.compress(f"Category,Time,POI,User\nbar,{TIME},y,2\n".encode())
    )
    typed = {"user": [3.0], "poi": ["z"], "time": [TIME], "category": [None]}
    pq.write_table(pa.table(typed), folder / "part-2.parquet")
    (folder / "part-3.csv").touch()
    (folder / "part-4.csv").write_text(HEADER)
    (folder / "_temporary").mkdir()
    for name in ("_SUCCESS", ".part-0.csv.crc", "_temporary/part-9.csv"):
        (folder / name).write_text("junk")
    return folder


def test_a_folder_or_a_glob_is_one_table(folder):
    whole = read(folder)
    assert (
        rows(whole) == rows(read(folder, whole.options, strict=False)) == [("1", "x"), ("2", "y"), ("3", "z")]
    )
    assert rows(read(folder / "*")) == rows(read(f"{folder.parent}/**/part-*")) == rows(whole)
    assert rows(read(folder / "part-[1-2].*")) == rows(whole)[1:]
    with pytest.raises(InputError, match="no file with data"):
        read(folder / "*.xlsx")
    assert list(silo_files(folder.rename(folder.with_name("a")).parents[1])) == ["a"]


def test_a_name_with_brackets_is_a_file_even_when_it_is_gone(tmp_path):
    for name, user in (("v[1].csv", "ann"), ("v1.csv", "bob"), ("v[0-9].csv", "cy")):
        (tmp_path / name).write_text(f"{HEADER}{user},x,{TIME},bar\n")
    assert [*read(tmp_path / "v[1].csv").users, *read(tmp_path / "v[0-9].csv").users] == ["ann", "cy"]
    (tmp_path / "v[1].csv").unlink()
    with pytest.raises(InputError, match="No such file"):
        read(tmp_path / "v[1].csv")


@pytest.mark.parametrize("name", ["a.csv", "z.csv"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"user,poi,time\n9,x,{TIME}\n", " has no column 'category', which part-0.csv has"),
        (f"user,time,category\n9,{TIME},bar\n", ": no column poi_id"),
        (f'{HEADER}9,x,{TIME},"bar', ": line 2 has a quotation mark"),
        (f"{HEADER}9,x,soon,bar\n", ": data row 1, user_id '9'"),
        ("PAR1 and no more", ": not readable as Parquet"),
    ],
)
def test_a_bad_part_is_named_and_at_a_job_changes_no_other(folder, name, text, message):
    before = read(folder)
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=name + message):
        read(folder)
    assert rows(read(folder, before.options, strict=False)) == rows(before)


def test_folders_of_a_hive_partitioning_are_columns(tmp_path):
    for store, sales in (("007", 1), ("a%2Fb", 2)):
        (part := tmp_path / f"store={store}/part-0.csv").parent.mkdir()
        part.write_text(f"date,sales\n2025-01-01,{sales}\n2025-01-02,{sales}\n")
    first = get_task("sales").read(tmp_path)
    for table in (first, get_task("sales").read(tmp_path, first.options, strict=False)):
        assert (list(table.series), list(table.sales)) == (["007", "a/b"], [1, 1, 2, 2])
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(InputError, match="Delta"):
        get_task("sales").read(tmp_path)


def test_a_silo_sees_a_part_come_change_and_go(folder):
    dataset, part = Dataset("poi", "poi", folder, {}), folder / "part-5.csv"
    stamps = [stamp_of(dataset)]
    for text in (HEADER, HEADER * 2):
        part.write_text(text)
        stamps.append(stamp_of(dataset))
    part.unlink()
    (folder / "_SUCCESS").touch()
    assert len(set(stamps)) == 3 and stamp_of(dataset) == stamps[0]
