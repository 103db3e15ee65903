"""The `dataset` task: file formats, partitions, and the statistics that agents share."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, strategies as st
from sklearn.preprocessing import StandardScaler

import squall
from squall.planning.loader import load_plan
from squall.planning.schema_negotiation import negotiate_locally
from squall_envs.dataset import partitions
from squall_envs.dataset.raw_table import RawTable
from squall_envs.dataset.second_moments import decode_matrix
from table_files import build_task_section

SALES_CSV = "size,town,price,sold\n1.5,Köln,1200,yes\n-2.25,Bonn,800,no\n3,Köln,15000.5,no\n4,Bonn,20,yes\n"
SALES_LINES = SALES_CSV.splitlines()
NUMERIC_COLUMNS = np.array([[1.5, 1200], [-2.25, 800], [3, 15000.5], [4, 20]])
CSV_DIALECTS = {
    "plain": SALES_CSV.encode(),
    "crlf-and-bom": SALES_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "cp1252": SALES_CSV.encode("cp1252"),
    "utf-16-with-tabs": SALES_CSV.replace(",", "\t").encode("utf-16"),
    "german-locale": (
        SALES_CSV.replace(",", ";").replace(".", ",").replace("15000", "15.000").replace("1200", "1.200").encode()
    ),
    "currency": (
        SALES_CSV.replace("1200", '"$1,200"').replace("15000.5", '"$15,000.50"').replace("-2", "\N{MINUS SIGN}2")
    ).encode(),
    "title-and-blank-rows": ("Sales, first quarter\n\n" + SALES_CSV.replace("no\n", "no\n\n,,,\n") + "\n\n").encode(),
    "title-with-one-field-fewer": ("Sales,2024,north\n" + SALES_CSV).encode(),
    "r-row-names": "".join(f"{f'{index},' * bool(index)}{line}\n" for index, line in enumerate(SALES_LINES)).encode(),
    "space-as-thousands-separator": SALES_CSV.replace("15000", "15 000").encode(),
    "padded-title": ("Sales,,,\n,,,\n" + SALES_CSV).encode(),
    "whitespace-and-upper-case": SALES_CSV.replace("sold", "SOLD").replace(",", " , ").encode(),
    "index-column": "".join(f"{index or ''},{line},\n" for index, line in enumerate(SALES_LINES)).encode(),
}


def build_experiment(file, agent_count=1, **task_settings):
    return {
        "agents": agent_count,
        "task": {"kind": "dataset", "file": file, "label": "sold", "test": 0} | task_settings,
    }


def load_schema_and_shard(file, **task_settings):
    task = load_plan(build_experiment(file, **task_settings)).task
    return task.schema, task.shard(0)


def assert_matches_sales_table(file):
    schema, shard = load_schema_and_shard(file)
    assert schema.categories == {"town": ["Bonn", "Köln"]}
    assert (schema.classes, shard.targets.tolist()) == (["no", "yes"], [1, 0, 0, 1])
    expected = np.column_stack((StandardScaler().fit_transform(NUMERIC_COLUMNS), [0, 1, 0, 1], [1, 0, 1, 0]))
    np.testing.assert_allclose(shard.features, expected, atol=1e-6)


@pytest.mark.parametrize("dialect", CSV_DIALECTS)
def test_every_csv_dialect_gives_the_same_table(dialect):
    Path("sales.csv").write_bytes(CSV_DIALECTS[dialect])
    assert_matches_sales_table("sales.csv")


def test_parquet_and_npz_give_the_same_table_as_csv():
    columns = {"size": NUMERIC_COLUMNS[:, 0], "town": np.array(["Köln", "Bonn"] * 2), "price": NUMERIC_COLUMNS[:, 1]}
    columns["sold"] = np.array(["yes", "no", "no", "yes"])
    pyarrow.parquet.write_table(pa.table(columns), "sales.parquet")
    np.savez("sales.npz", **columns)
    assert_matches_sales_table("sales.parquet")
    assert_matches_sales_table("sales.npz")


@pytest.mark.parametrize("file", ["empty.parquet", "empty.npz"])
def test_file_without_rows_is_rejected(file):
    columns = {"size": np.zeros(0), "sold": np.zeros(0)}
    pyarrow.parquet.write_table(pa.table(columns), "empty.parquet")
    np.savez("empty.npz", **columns)
    with pytest.raises(squall.BadInput, match=f"{file} has no rows"):
        load_schema_and_shard(file)


def test_parquet_file_with_only_a_pandas_index_is_rejected_with_one_message():
    pd.DataFrame(index=[3, 1, 4]).to_parquet("index.parquet")
    assert pyarrow.parquet.read_schema("index.parquet").names == ["__index_level_0__"]
    # k-means needs no label, so the rows are read. A missing label column would be rejected before that.
    experiment = {"agents": 1, "task": {"kind": "dataset", "file": "index.parquet", "test": 0}, "learner": "k-means"}
    with pytest.raises(squall.BadInput, match=r"task\.file: .*index\.parquet: the data has 0 features") as exc_info:
        squall.run(experiment)
    assert len(str(exc_info.value).splitlines()) == 1
    assert not Path("runs").exists()


def test_missing_values_are_imputed_and_counted_in_the_result():
    Path("sales.csv").write_text(SALES_CSV.replace("800", "").replace("3,Köln", "NA,"))
    _, shard = load_schema_and_shard("sales.csv")
    assert (len(shard.features), shard.features[1, 1], shard.features[2, [0, 2, 3]].tolist()) == (4, 0, [0, 0, 0])
    result = squall.run(build_experiment("sales.csv"))
    assert "3 missing values were replaced" in str(result)
    model = squall.load(result.folder)
    assert model.predict([[1.5, "Köln", 1200], [-2.25, "Bonn", None]]).tolist() == ["yes", "no"]
    assert model.predict({"price": [1200], "Town": ["Köln"], "size": [1.5]}).tolist() == ["yes"]
    with pytest.raises(squall.BadInput, match="expected rows of size, town, price"):
        model.predict([[1, 2]])


INVALID_CSV_CASES = {
    "no-label-column": (
        SALES_CSV.replace("sold", "bought"),
        "task.label: .*has no column 'sold'. Its columns: size, town, price, bought",
    ),
    "typo-below-title": ("Title\n\n" + SALES_CSV.replace("800", "80O"), "row 5, column 'price': '80O' is not a number"),
    "infinite-value": (SALES_CSV.replace("800", "inf"), "row 3, column 'price': 'inf' is not a number"),
    "missing-label": (SALES_CSV.replace("20,yes", "20,"), "task.label: .*row 5 has a missing value in column 'sold'"),
    "short-row": (SALES_CSV.replace("800,no", "800"), "row 3 has 3 fields"),
    "duplicate-column": (SALES_CSV.replace("size", "price"), "several columns named 'price'"),
    "case-collision": (SALES_CSV.replace("size", "Price"), "columns 'Price' and 'price' differ only in letter case"),
    "ambiguous-decimal-mark": (
        "a;sold\n1,200;yes\n3,400;no\n",
        "task.decimal: .*'3,400' could have a decimal mark or a thousands separator",
    ),
    "no-header": ("1.5,2,1\n3,4,0\n", "row 1 contains numbers; expected column names"),
    "unclosed-quote": (SALES_CSV.replace("800,no", '800,"no'), "row 3 has an unclosed quote"),
    "dash-placeholder": ("a,sold\n-,0\n-,1\n-,0\n1.5,1\n", "row 2, column 'a': '-' is not a number"),
    "apostrophe-in-number": (SALES_CSV.replace("800", "5'11"), "row 3, column 'price'"),
    "late-comma": ("a;sold\n" + "1;0\n" * 300 + "1,250;1\n", "row 302, column 'a': '1,250' is not a number"),
    "header-only": ("a,sold\n", "no rows below its header"),
    "empty-file": ("", r"sales\.csv is empty"),
    "identifier-column": (
        "name,sold\n" + "".join(f"n{index},{index % 2}\n" for index in range(50)),
        r"Add `ignore: \[name\]`",
    ),
}


@pytest.mark.parametrize(("content", "message"), INVALID_CSV_CASES.values(), ids=INVALID_CSV_CASES)
def test_invalid_csv_is_rejected_with_the_location_and_the_fix(content, message):
    Path("sales.csv").write_text(content)
    with pytest.raises(squall.BadInput, match=message):
        load_schema_and_shard("sales.csv")


@given(st.sampled_from(["iid", "by-label", "dirichlet"]), st.integers(1, 9), st.integers(20, 200), st.integers(0, 99))
def test_partition_assigns_every_row_once_and_at_least_two_rows_per_agent(partition, agent_count, row_count, seed):
    generator = np.random.default_rng(seed)
    table = RawTable("", ["x"], np.zeros((row_count, 1)), labels=generator.integers(4, size=row_count).astype(float))
    shards = partitions.partition_samples(table, agent_count, partition, 0.05, generator)
    assert sorted(np.concatenate(shards)) == list(range(row_count))
    assert len(shards) == agent_count
    assert min(map(len, shards)) >= 2


def test_label_skew_increases_from_iid_to_dirichlet_to_by_label():
    def compute_majority_fraction(**task_settings):
        """Return the fraction of an agent's samples that have its most frequent label, averaged over the agents."""
        task = load_plan({"agents": 10, "task": build_task_section("digits", **task_settings)}).task
        agent_targets = (task.shard(agent).targets for agent in range(10))
        return np.mean([np.bincount(targets).max() / len(targets) for targets in agent_targets])

    assert compute_majority_fraction() < 0.2
    assert 0.35 < compute_majority_fraction(partition="dirichlet", concentration=0.1) < 0.85
    assert compute_majority_fraction(partition="by_label") > 0.85


def test_partition_column_assigns_rows_and_is_not_a_feature():
    Path("sales.csv").write_text(SALES_CSV)
    task = load_plan(build_experiment("sales.csv", agent_count=2, partition="Town")).task
    assert (task.schema.columns, task.shard(0).targets.tolist()) == (["size", "price"], [0, 1])


def test_merged_statistics_match_the_pooled_data_when_files_have_different_categories():
    Path("a.csv").write_text("size,town,sold\n" + "1e9,Bonn,yes\n1000000002,Bonn,yes\n" * 5)
    Path("b.csv").write_text("Town,sold,SIZE\n" + "Ulm,no,1000000004\nBonn,maybe,1000000004\nUlm,no,1000000010\n" * 5)
    plan = load_plan({"task": {"kind": "dataset", "file": ["a.csv", "b.csv"], "label": "sold", "test": 0}})
    task = negotiate_locally(plan).task
    features = np.concatenate([task.shard(agent).features for agent in range(2)])
    np.testing.assert_allclose(features[[0, 1, 10, 11, 12], 0], np.array([-4, -2, 0, 0, 6]) / 11.2**0.5, atol=1e-6)
    design_matrix = np.column_stack((features, np.ones(25)))
    expected_moments = design_matrix.T @ design_matrix / 25
    np.testing.assert_allclose(decode_matrix(task.schema.second_moments), expected_moments, atol=1e-6)
    assert task.schema.classes == ["maybe", "no", "yes"]


def test_second_moments_do_not_leak_the_row_of_a_rare_category():
    Path("a.csv").write_text("pay,town,sold\n" + "1,Bonn,yes\n2,Bonn,no\n" * 50 + "123456,Ulm,no\n")
    schema, _ = load_schema_and_shard("a.csv")
    assert np.flatnonzero(decode_matrix(schema.second_moments)[2]).tolist() == [2]


def test_unscaled_features_keep_their_values_and_an_ignored_column_does_not_affect_parsing():
    Path("a.csv").write_text('x,tags,sold\n1.250,"1,2",NA\n,"3,4",EU\n2.750,"5,6",EU\n')
    schema, shard = load_schema_and_shard("a.csv", scale=False, ignore="tags", text="sold")
    assert (shard.features.ravel().tolist(), schema.classes) == ([1.25, 2, 2.75], ["EU", "NA"])


def test_mix_of_uint8_and_float_image_files_is_rejected():
    images, labels = np.random.default_rng(0).integers(256, size=(20, 4, 4)), np.arange(20) % 2
    np.savez("uint8.npz", x=images.astype(np.uint8), y=labels)
    np.savez("float.npz", x=images / 255, y=labels)
    with pytest.raises(squall.BadInput, match=r"only one of .*uint8\.npz and .*float\.npz"):
        squall.run({"task": {"kind": "dataset", "file": ["uint8.npz", "float.npz"], "label": "y"}})
