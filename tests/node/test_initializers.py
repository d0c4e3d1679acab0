import os
import subprocess
import sys

import boto3
import pytest
from moto.server import ThreadedMotoServer

from tests.node.pods import document, replicated, runtime, train_job, variables
from tests.shed import ROOT

LIST = ["sh", "-c", "cd /workspace && find . -type f ! -path '*/.cache/*' | sort | sed 's/^/has /'"]
KEYS = {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    url = "http://{}:{}".format(*server.get_host_and_port())
    s3 = boto3.Session(*KEYS.values(), region_name="us-east-1").client("s3", endpoint_url=url)
    s3.create_bucket(Bucket="lab")
    for key in ("train/a.csv", "train/more/b.csv", "train/c.tmp", "train/empty/", "train2/d.csv", "odd/../../up"):
        s3.put_object(Bucket="lab", Key=key, Body=key.encode() + b"\n")
    yield url
    server.stop()


def fetching(name, command=LIST, **initializer):
    return train_job(name, "torch-with-initializers", {"initializer": initializer}, command=command)


def listed(lines):
    return [line.removeprefix("has ./") for line in lines if line.startswith("has ")]


def test_a_dataset_comes_from_s3_and_a_model_from_this_machine(api, endpoint, tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights/w.bin").touch()
    dataset = {
        "storageUri": "s3://lab/train",
        "secretRef": {"name": "s3"},
        "env": variables(ENDPOINT=endpoint, IGNORE_PATTERNS="*.tmp", ROLE_ARN="arn:aws:iam::123456789012:role/reader"),
    }
    command = [*LIST[:2], f"{LIST[2]}; cat dataset/more/b.csv"]
    both = fetching("both", command, dataset=dataset, model={"storageUri": tmp_path.as_uri()})

    lines = api.run(document("Secret", "s3", stringData=KEYS), both)

    assert listed(lines) == ["dataset/a.csv", "dataset/more/b.csv", "model/weights/w.bin"]
    assert "train/more/b.csv" in lines
    assert not os.path.exists("/workspace/dataset/a.csv")


def test_a_model_comes_from_the_hub(api):
    passed_on = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "SSL_CERT_"))}
    passed_on["HF_HUB_ETAG_TIMEOUT"] = "120"  # The hub's client overflows on the huge values that stand for "never".
    env = variables(**passed_on | {"HF_HOME": "hub", "IGNORE_PATTERNS": "*.safetensors,*/*,tokenizer*,vocab*,data*"})

    lines = api.run(fetching("hub", model={"storageUri": "hf://sentence-transformers/all-MiniLM-L6-v2", "env": env}))

    assert "model/config.json" in listed(lines)
    assert all(name.endswith(".json") for name in listed(lines))


@pytest.mark.parametrize(
    ("name", "uri", "message"),
    [
        ("escape", "s3://lab/odd", "would be written outside /workspace/dataset"),
        ("nothing", "s3://lab/tra", 'bucket lab has no object or folder "tra"'),
        ("bucket", "s3://other/train", "NoSuchBucket"),
        ("path", "file:///lab-lost", "No such file or directory: '/lab-lost'"),
        ("scheme", "ftp://lab/train", "must start with hf://, s3:// or file://"),
    ],
)
def test_what_cannot_be_fetched_fails_the_job_before_it_trains(api, endpoint, name, uri, message):
    told = api.failure(fetching(name, dataset={"storageUri": uri, "env": variables(ENDPOINT=endpoint, **KEYS)}))

    assert message in told
    assert "Traceback" not in told
    assert len(api.pods(name)) == 2


def test_an_initializer_with_no_volume_writes_nothing_to_the_machine(api, tmp_path):
    step = "dataset-initializer"
    bare = runtime("bare", replicated(step, {"name": step, "env": variables(STORAGE_URI=tmp_path.as_uri())}, step=step))

    assert "no volume to fetch into" in api.failure(bare, train_job("bare", "bare"))


def test_a_missing_extra_is_named(tmp_path):
    command = [sys.executable, "-S", "-m", "trainshed.initializers", "model", tmp_path]
    env = {"PYTHONPATH": str(ROOT / "src"), "STORAGE_URI": "hf://lab/model"}

    assert "pip install 'trainshed[hf]'" in subprocess.run(command, env=env, capture_output=True, text=True).stderr
