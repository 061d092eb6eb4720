"""What a release has stored opens whole."""

import json
import shutil
from datetime import date

import pandas as pd
import pytest
import xgboost
import yaml
from prefect import flow, get_client
from prefect.blocks.core import Block
from prefect.client.schemas.actions import BlockDocumentCreate
from prefect.results import ResultRecord

from prefect_hetero import HeteroError, Model, make_dmatrix, predict, read_data, train_xgboost
from prefect_hetero.flows import retrain_flow, sweep_flow
from tests.models.cases import spread
from tests.project.serving import Served
from tests.released.record import CHECKPOINTED, HERE, SWEPT, blocks
from tests.support import wait_until
from tests.witness import log_of, this_run


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(HERE / "0.1.0.zip", tmp_path)
    return tmp_path


def assert_scores_as_it_did(model, kind, stored):
    scores = predict.fn(model, pd.read_parquet(stored / "rows.parquet")).compute()
    pd.testing.assert_frame_equal(scores, pd.read_parquet(stored / f"{kind}.parquet"), atol=1e-6)


@pytest.mark.parametrize("kind", ["xgboost", "forest", "kmeans"])
def test_a_model_scores_as_it_did_and_loses_nothing_when_saved_again(stored, kind):
    assert_scores_as_it_did(model := Model.load(stored / kind), kind, stored)
    model.save(stored / "again")
    old, new = (json.loads((stored / at / "manifest.json").read_text()) for at in (kind, "again"))
    kept = old.keys() - {"format_version", "sha256", "versions"}
    assert {name: new[name] for name in kept} == {name: old[name] for name in kept}


def test_a_booster_file_alone_has_its_categories_and_classes(stored):
    model = Model.load(stored / "xgboost/model.ubj")
    assert (model.categories, model.classes) == ({"kind": ["north", "süd", "west"]}, ["no", "yes"])
    assert_scores_as_it_did(model, "xgboost", stored)


def test_a_model_that_prefect_persisted_opens(stored):
    model = ResultRecord.deserialize((stored / "results/model").read_bytes()).result
    assert (model.notes, len(model.history["train"]["logloss"])) == ({"source": "made-up rows"}, 4)
    assert_scores_as_it_did(model, "xgboost", stored)


def test_a_checkpoint_resumes(stored, cluster):
    @flow(task_runner=cluster.runner())
    def go_on():
        rows = spread(pd.read_parquet(stored / "rows.parquet"))
        options = {"rounds": 6, "checkpoint": stored / "checkpoints", **CHECKPOINTED}
        model = train_xgboost.submit(make_dmatrix.submit(rows, label="answer"), **options)
        return model.result(), this_run()

    earlier = xgboost.Booster(model_file=stored / "checkpoints/round-000004.ubj").get_dump()
    model, run_id = go_on()
    assert (model.booster.get_dump()[:4], model.booster.num_boosted_rounds()) == (earlier, 6)
    before = Model.load(stored / "xgboost").history["train"]["logloss"]
    assert model.history["train"]["logloss"][:4] == before
    wait_until(lambda: "resumes from the checkpoint at round 4" in log_of(run_id), "the log")


def test_latest_leads_to_its_model_and_is_compared_with_the_next(stored, cluster):
    assert Model.load(stored / "nightly/latest").booster.num_boosted_rounds() == 2
    earlier, rows = (
        json.loads((stored / "nightly/latest").read_text()),
        str(stored / "rows.parquet"),
    )
    options = {"valid": rows, "compare": "logloss", "rounds": 3, "date": date(2026, 3, 2)}
    report = retrain_flow(
        rows, "answer", str(stored / "nightly"), cluster=cluster.block(), **options
    )
    assert report["is_latest"]
    assert report["comparison"]["against"].endswith(earlier["folder"])
    released = json.loads((stored / "nightly" / earlier["folder"] / "report.json").read_text())
    assert released.keys() <= report.keys()


def test_a_sweep_adds_to_the_samples_that_are_there(stored, cluster):
    earlier = (file := stored / "sweep/samples.csv").read_text()
    sweep_flow(str(stored / "sweep"), cluster=cluster.block(), **SWEPT)
    assert file.read_text().startswith(earlier)
    assert pd.read_csv(file)["rows"].tolist() == [200, 200]


def test_a_written_folder_reads_whole_unless_it_is_marked_incomplete(stored):
    rows, folder = pd.read_parquet(stored / "rows.parquet"), stored / "written"
    assert (folder / "_SUCCESS").is_file()
    found = read_data.fn(folder).compute().sort_values("b")
    expected = rows.sort_values("b")
    assert (
        found[["b", "kind", "answer"]].to_numpy().tolist()
        == expected.iloc[:, 1:].to_numpy().tolist()
    )
    (folder / "_INCOMPLETE").touch()
    with pytest.raises(HeteroError, match="its last write failed: it holds _INCOMPLETE"):
        read_data.fn(folder)


@pytest.mark.parametrize("block", blocks(), ids=lambda block: type(block).__name__)
def test_a_block_document_loads_with_its_values(stored, prefect_api, block):
    slug, name = block.get_block_type_slug(), "from-0-1"
    type(block).register_type_and_schema()
    with get_client(sync_client=True) as client:
        kind = client.read_block_type_by_slug(slug).id
        schema = client.get_most_recent_block_schema_for_block_type(kind).id
        data = json.loads((stored / "blocks.json").read_text())[slug]
        document = BlockDocumentCreate(
            name=name, data=data, block_type_id=kind, block_schema_id=schema
        )
        client.create_block_document(document)
    loaded, secrets = Block.load(f"{slug}/{name}"), {"include_secrets": True}
    type(block).delete(name)
    assert type(loaded) is type(block)
    for field in type(block).model_fields:
        dumps = [each.model_dump(include={field}, context=secrets) for each in (loaded, block)]
        assert dumps[0][field] == dumps[1][field]


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_project_that_init_wrote_deploys(stored):
    shipped = yaml.safe_load((stored / "project/deployments/prefect.yaml").read_text())
    # `init` keeps the files that are there.
    project = Served(stored / "project")
    try:
        project.wait()
        deployed = {each.name for each in project.client.read_deployments()}
    finally:
        project.interrupt()
    assert deployed == {each["name"] for each in shipped["deployments"]}
