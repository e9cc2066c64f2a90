"""Check-ins and catalogues as maps and recommender toolkits keep them."""

import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fedkg
from federations import write_town
from fedkg.errors import InputError
from fedkg.tables.options import ReadOptions
from fedkg.tasks.poi.data.reading import read_catalog
from fedkg.tasks.poi.data.tables import read
from fedkg_cli.main import make_app

TIME = "2025-06-01T10:00:00Z"
VISITS = f"member;venue_id;timestamp\nann;x;{TIME}\nbob;y;{TIME}\n"
PLACES = "poi_id,lat,lon\nx,52.5,13.25\ny,-33.75,151.5\n"
EXPECTED = [["x", "y"], [52.5, -33.75], [13.25, 151.5]]


def run(*words):
    return CliRunner().invoke(make_app(), list(map(str, words)), catch_exceptions=False).stdout


def check(*words):
    return json.loads(run("data", "check", "poi", *words, "--json"))


def places(file):
    return [list(column) for column in read_catalog(file, ReadOptions()).columns().values()][:3]


def wkb(x, y):
    return struct.pack("<BIdd", 1, 1, x, y)


def feature(name, *position, kind="Point", **properties):
    geometry = {"type": kind, "coordinates": position} if position else None
    return {"type": "Feature", "id": name, "properties": properties or None, "geometry": geometry}


FEATURES = [feature("x", 13.25, 52.5, 34, amenity="bar"), feature("y", 151.5, -33.75), feature("nowhere")]


def collection(features=FEATURES, **members):
    return json.dumps({"type": "FeatureCollection", "features": features, **members}, indent=1)


def test_coordinates_may_be_in_the_catalogue_alone(save):
    facts = check(save(VISITS), "--catalog", save(PLACES))
    assert (facts["kept"], facts["catalog"]["rows_by_id"]) == (2, 2)
    assert len(read(save(VISITS), read(save(VISITS)).options, strict=False)) == 2


def test_coordinates_under_unknown_names_are_not_dropped_without_a_word(save, caplog):
    read(save(f"user,poi,time,Breite,Länge\nann,x,{TIME},52.5,13.25\n"))
    assert "'Breite', 'Länge'; name it with --column latitude=" in caplog.text
    with pytest.raises(InputError, match="no column longitude among"):
        read(save(f"user,poi,time,lat,Länge\nann,x,{TIME},52.5,13.25\n"))
    with pytest.raises(InputError, match="no column latitude or longitude"):
        places(save("poi_id,Breite,Länge\nx,52.5,13.25\n"))


@pytest.mark.parametrize(
    ("visits", "catalog", "columns"),
    [
        ("venue_id", "fsq_id,lat,lon", []),
        ("venue_id", "Nummer,Nord,Ost", ["poi_id=Nummer", "latitude=Nord", "longitude=Ost"]),
        ("Laden", "poi_id,lat,lon", ["poi_id=Laden"]),
        ("Laden", "Nummer,lat,lon", ["poi_id=Laden", "catalog.poi_id=Nummer"]),
    ],
)
def test_a_column_may_be_named_that_only_one_table_has(save, visits, catalog, columns):
    tables = save(VISITS.replace("venue_id", visits)), save(PLACES.replace("poi_id,lat,lon", catalog))
    facts = check(tables[0], "--catalog", tables[1], *(f"--column={each}" for each in columns))
    assert (facts["columns"]["poi_id"], facts["catalog"]["rows_by_id"]) == (visits, 2)


@pytest.mark.parametrize("column", ["poi_id=Typo", "catalog.poi_id=Typo"])
def test_a_column_that_neither_table_has_is_refused(save, column):
    with pytest.raises(InputError, match="'Typo'"):
        check(save(VISITS), "--catalog", save(PLACES), "--column", column)


def test_typed_headers_with_offsets(save):
    header = "user_id:token\titem_id:token\ttimezone_offset:float\ttimestamp:float\n"
    file = save(header + "3\t9\t330.0\t1750000000.0\n", "town.inter")
    for table in (first := read(file), read(file, first.options, strict=False)):
        assert (*table.users, *table.place_ids, *table.time, *table.utc_offset) == (
            "3",
            "9",
            1750000000,
            19800,
        )
    assert places(save(PLACES.replace("poi_id,lat,lon", "item_id:token,lat:float,lon:float"))) == EXPECTED


@pytest.mark.parametrize(
    "point",
    [
        "POINT (13.25 52.5)",
        "point z(1.325e1 52.5 34)",
        "SRID=4326;POINT(13.25 52.5)",
        wkb(13.25, 52.5).hex(),
        struct.pack(">BIIdd", 0, 0x20000001, 4326, 13.25, 52.5).hex().upper(),
    ],
)
def test_a_point_has_its_longitude_first(save, point):
    table = read(save(f"user,poi,started_at,geom\nann,x,{TIME},{point}\nbob,x,{TIME},POINT EMPTY\n"))
    np.testing.assert_equal([table.latitude, table.longitude], [[52.5, np.nan], [13.25, np.nan]])


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("SRID=3857;POINT(13 52)", "convert it to WGS 84"),
        (struct.pack("<BIIdd", 1, 0x20000001, 2056, 13, 52).hex(), "convert it to WGS 84"),
        ("POINT (-33.75 151.5)", "not a longitude and then a latitude"),
        ("LINESTRING (1 2, 3 4)", "not a point"),
        (wkb(1, 2)[:-1].hex(), "not a point"),
    ],
)
def test_any_other_geometry_is_refused_and_at_a_job_spoils_only_its_row(save, cell, message):
    good = f"user,poi,time,wkt\nann,x,{TIME},POINT (13.25 52.5)\n"
    spoilt = save(f'{good}bob,x,{TIME},"{cell}"\n')
    with pytest.raises(InputError, match=f"data row 2.*{message}"):
        read(spoilt)
    table = read(spoilt, read(save(good)).options, strict=False)
    assert (*table.users, *table.latitude) == ("ann", 52.5)


def test_two_columns_of_coordinates_win_over_a_geometry(save):
    table = read(save(f"user,poi,time,lat,lon,geometry\nann,x,{TIME},52.5,13.25,POLYGON EMPTY\n"))
    assert table.latitude[0] == 52.5 and "geometry" not in table.options.columns


def test_geojson(save):
    named = {"type": "name", "properties": {"name": "urn:ogc:def:crs:OGC:1.3:CRS84"}}
    for text in (collection(), "\ufeff" + collection(crs=named), "\n".join(map(json.dumps, FEATURES))):
        assert places(save(text)) == EXPECTED
    assert read_catalog(save(collection()), ReadOptions()).categories == ("bar",)
    for text, message in {
        collection(crs={"properties": {"name": "EPSG:27700"}}): "EPSG:27700.*WGS 84",
        collection([feature("x", [1, 2], [3, 4], kind="LineString")]): "'LineString' is not a point",
        collection()[:-20]: "cut off",
        '[{"poi_id": "x"}]': "not GeoJSON",
    }.items():
        with pytest.raises(InputError, match=message):
            places(save(text))


def test_at_a_job_no_feature_decides_which_properties_are_read(save):
    ann = feature(1, 13.25, 52.5, user=7, poi="x", time=TIME)
    bob = feature(2, 1, 2, user=8.5, poi="y", time=TIME, category="bar")
    options = read(save(collection([ann, bob]))).options
    for others in ([], [feature(3, 1, 2, User="eve", POI="z")], ["junk"]):
        table = read(save(collection([*others, ann])), options, strict=False)
        assert (*table.users, *table.latitude) == ("7", 52.5)


def test_geoparquet(tmp_path):
    def saved(points, **described):
        table = pa.table({"id": ["x", "y"], "geometry": points})
        metadata = {"geo": json.dumps({"columns": {"geometry": described}})}
        pq.write_table(table.replace_schema_metadata(metadata), tmp_path / "places.parquet")
        return tmp_path / "places.parquet"

    binary = [wkb(13.25, 52.5), wkb(151.5, -33.75)]
    assert places(saved(binary, encoding="WKB")) == EXPECTED
    assert places(saved(binary, crs={"id": {"authority": "EPSG", "code": 4326}})) == EXPECTED
    assert places(saved([{"x": 13.25, "y": 52.5}, {"x": 151.5, "y": -33.75}], encoding="point")) == EXPECTED
    with pytest.raises(InputError, match=r"EPSG:3857.*WGS 84"):
        places(saved(binary, crs={"id": {"authority": "EPSG", "code": 3857}}))


def test_check_ins_without_coordinates_are_split_trained_on_and_answered_for(tmp_path):
    town, bare, data = write_town(tmp_path / "town", ["all"]), tmp_path / "bare.csv", tmp_path / "data"
    rows = (town / "silos/all.csv").read_text().splitlines()
    bare.write_text("".join(",".join(row.split(",")[:3]) + "\n" for row in rows))
    with pytest.raises(InputError, match="--catalog"):
        run("split", "poi", bare, "--out", data)
    run("split", "poi", bare, "--catalog", town / "catalog.csv", "--silos", 2, "--out", data)
    assert places(data / "catalog.csv") == places(town / "catalog.csv")

    listed = zip(*places(data / "catalog.csv"), strict=True)
    (data / "catalog.geojson").write_text(collection([feature(0, x, y, Nr=name) for name, y, x in listed]))
    (data / "catalog.csv").unlink()
    options, settings = ReadOptions(columns={"poi_id": "Nr"}), {"stgan": False, "gkd": False}
    result = fedkg.simulate("poi", data, tmp_path / "out", method="alone", options=options, settings=settings)
    result.report(tmp_path / "report.html")
    model = fedkg.load(next((tmp_path / "out/models").iterdir()))
    (asked := tmp_path / "asked.csv").write_text(f"user_id,timestamp\nall-user-0,{TIME}\n")
    without, given = (model.recommend(history, asked).columns() for history in (bare, town / "silos/all.csv"))
    assert without == given and len(given["poi_id"]) == 10
