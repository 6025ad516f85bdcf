import json
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import safetensors.torch
import torch
from pyarrow import fs
from torch.testing import assert_close

from tests.servers import free_port, serving
from vrec_platform import tensor_file
from vrec_platform.records import Record
from vrec_platform.storage import StorageError
from vrec_platform.store import Store
from vrec_platform.tensor_file import ChunkedTensor, TensorFileReader, serialize_tensors
from vrec_platform.train.checkpoints import Checkpoints, Position


@pytest.fixture
def stored(tmp_path):
    store = Store(tmp_path / "a store #1 100%")
    blob = store.put_tensors({"weights": torch.arange(6).view(2, 3).T})
    return store, Record(name="stage", key="k", files={"output": blob}, settings={}, inputs={}, seconds=1)


def test_a_stage_is_finished_only_when_its_manifest_exists(stored):
    store, record = stored
    assert store.find("stage", "k") is None
    store.finish(record)
    assert store.find("stage", "k") == record
    assert store.tensors(record.files["output"])["weights"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_damaged_file_is_refused_and_a_deleted_one_is_computed_again(stored):
    store, record = stored
    store.finish(record)
    name = f"blobs/{record.files['output']}"
    store.write(name, store.read(name)[:-1] + b"\x07")
    with pytest.raises(StorageError, match="damaged"):
        store.tensors(record.files["output"])
    store.delete(name)
    assert store.find("stage", "k") is None


@pytest.fixture(scope="module")
def s3_endpoint(tmp_path_factory):
    port = free_port()
    with serving(tmp_path_factory.mktemp("s3"), port, "moto_server", "-H", "127.0.0.1", "-p", port):
        yield f"127.0.0.1:{port}"


@pytest.fixture(params=["local", "s3"])
def store(request, tmp_path, monkeypatch):
    """An empty store of each kind. Temporary files go to `tmp_path / "tmp"`."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    if request.param == "local":
        return Store(tmp_path / "store")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = f"scheme=http&endpoint_override={request.getfixturevalue('s3_endpoint')}&region=us-east-1"
    filesystem, bucket = fs.FileSystem.from_uri(
        f"s3://key:secret@bucket?{options}&allow_bucket_creation=true"
    )
    filesystem.create_dir(bucket)
    return Store(f"s3://key:secret@{bucket}/{tmp_path.name}?{options}")


def test_streamed_bytes_match_safetensors_library(monkeypatch):
    monkeypatch.setattr(tensor_file, "CHUNK_BYTES", 16)
    values = torch.arange(60).view(3, 4, 5)
    tensors = {f"é/{dtype}": values.to(dtype, copy=True) for dtype in tensor_file._DTYPE_NAMES}
    tensors |= {"transposed": values.mT, "scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    tensors["strided"] = torch.arange(4.0).view(2, 2)[:1, 0]
    packed = {
        name: torch.tensor(tensor.tolist(), dtype=tensor.dtype).view(tensor.shape)
        for name, tensor in tensors.items()
    }
    header, *chunks = serialize_tensors(tensors, {"key": "value"})
    assert b"".join([header, *chunks]) == safetensors.torch.save(packed, {"key": "value"})
    assert max(map(len, chunks)) == 16


def test_chunked_tensor_round_trips_without_leaving_temporary_files(store, tmp_path):
    values = torch.randn(7, 3)
    blob = store.put_tensors({"values": ChunkedTensor(values.dtype, (7, 3), iter(values.split(2)))})
    assert blob == store.put(safetensors.torch.save({"values": values}), "safetensors")
    store.tensors(blob)["values"].zero_()  # The mapping is copy-on-write.
    assert_close(store.tensors(blob), {"values": values})
    with store.open(f"blobs/{blob}") as file:
        TensorFileReader(file).read_into("values", destination := torch.empty(5), start=4)
    assert_close(destination, values.flatten()[4:9])
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.parametrize("store", ["local"], indirect=True)
def test_large_output_is_written_and_read_without_becoming_resident(store):
    process, chunk, resident_sizes = psutil.Process(), torch.ones(2**20), []

    def generate_chunks():
        for _ in range(32):
            resident_sizes.append(process.memory_info().rss)
            yield chunk

    blob = store.put_tensors({"values": ChunkedTensor(chunk.dtype, (32, 2**20), generate_chunks())})
    assert max(resident_sizes) - resident_sizes[0] < 32 * 2**20
    address = (values := store.tensors(blob)["values"]).data_ptr()
    (mapping,) = [
        entry
        for entry in process.memory_maps(grouped=False)
        if address in range(*(int(bound, 16) for bound in entry.addr.split("-")))
    ]
    assert blob in mapping.path
    assert mapping.rss < values.nbytes / 4


@pytest.mark.parametrize("chunk", [torch.zeros(3), torch.zeros(5), torch.zeros(4, dtype=torch.int32)])
def test_chunks_that_contradict_header_leave_no_file(store, chunk):
    tensors = {"values": ChunkedTensor(torch.float32, (4,), [chunk])}
    with pytest.raises((StorageError, ValueError), match="Tensor 'values' has"):
        store.put_tensors(tensors)
    with pytest.raises(StorageError, match="Tensor 'values' has"):
        store.write("blobs/named", serialize_tensors(tensors))
    assert store.listing("blobs") == []


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_concurrent_readers_share_one_download(store, monkeypatch):
    blob, open_file, download_names = store.put_tensors({"values": torch.arange(4)}), store.open, []

    def open_slowly(name):
        download_names.append(name)
        time.sleep(0.5)
        return open_file(name)

    monkeypatch.setattr(store, "open", open_slowly)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(store.tensors, [blob] * 3))
    assert [result["values"].tolist() for result in results] == [[0, 1, 2, 3]] * 3
    assert len(download_names) == 1


def test_corrupt_or_missing_blob_raises_storage_error(store):
    blob = store.put_tensors({"values": torch.arange(4)})
    store.write(f"blobs/{blob}", store.blob(blob)[:-1] + b"\x07")
    with pytest.raises(StorageError, match="damaged"):
        store.tensors(blob)
    store.delete(f"blobs/{blob}")
    with pytest.raises(StorageError, match="is missing"):
        store.tensors(blob)


def test_a_later_format_is_refused(stored):
    store, _ = stored
    store.write("stages/stage-k.json", json.dumps({"format": 99}).encode())
    with pytest.raises(StorageError, match="Upgrade vrec"):
        store.find("stage", "k")


def test_a_store_that_cannot_be_written_names_the_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="VREC_STORAGE"):
        Store(tmp_path / "file").write("blobs/a", b"")


def test_a_full_disk_is_named_and_leaves_the_previous_checkpoint_whole(tmp_path):
    def checkpoint(step):
        return Position(step=step), {"weights": torch.full((10_000,), step)}

    checkpoints, limits = (
        Checkpoints(Store(tmp_path), "stage", keep=1),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    checkpoints.save(*checkpoint(1))
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # the write fails halfway
    try:
        with pytest.raises(StorageError, match="free space"):
            checkpoints.save(*checkpoint(2))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert safetensors.torch.load_file(tmp_path / checkpoints.names()[0])["weights"].unique().tolist() == [1]
