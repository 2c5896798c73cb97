import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import ImageNetInfo

from hvexport import InputError
from hvexport.data.dataset import open_samples
from hvexport.data.image_lists import read_image_list
from hvexport.data.labels import class_indices, imagenet_ids, read_class_names
from hvexport.runtime.tasks.preprocessing import Preprocessing
from hvexport.runtime.tensor_spec import InputSpec

IMAGE = InputSpec("input", (1, 3, 4, 4))
PREPROCESSING = Preprocessing((4, 4))
STACK = np.random.RandomState(0).randn(5, 3, 4, 4).astype(np.float32)


def images(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        colour = zlib.crc32(name.encode()) & 0xFFFFFF
        Image.new("RGB", (6, 5), colour).save(folder / name, "PNG")
    return folder


def samples(source, inputs=(IMAGE,)):
    return open_samples(source, inputs, PREPROCESSING)


def stacked(found, name="input"):
    return np.concatenate([feeds[name] for feeds in found])


def test_images_are_found_at_any_depth_and_strays_are_not(tmp_path):
    images(
        tmp_path, "val/dog/deep/b.PNG", "val/chat é/a.JPEG", "val/.cache/c.png", "val/dog/._b.png"
    )
    (tmp_path / "val/dog/notes.txt").write_text("stray")
    (tmp_path / "val/dog/loop").symlink_to(tmp_path)
    found = samples(tmp_path)
    assert [Path(item.name).name for item in found.items] == ["a.JPEG", "b.PNG"]
    assert found.class_indices(2).tolist() == [0, 1]
    assert found.class_indices(3, ["Dog", "fish", "chat_e\u0301"]).tolist() == [2, 0]
    assert np.array_equal(found[1]["input"][0], PREPROCESSING(tmp_path / "val/dog/deep/b.PNG"))


def test_images_are_read_only_when_asked_for(tmp_path):
    images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "d.png").write_text("broken")
    found = samples(tmp_path)
    batches = [(len(feeds["input"]), real) for feeds, real in found[:3].batches(2)]
    assert batches == [(2, 2), (2, 1)]
    assert found.class_indices(3) is None
    with pytest.raises(InputError, match=r"d\.png"):
        list(found)


def test_a_uint8_input_gets_frames(tmp_path):
    frames = samples(images(tmp_path, "a.png"), [InputSpec("input", (1, 4, 4, 3), "uint8")])
    assert np.array_equal(
        PREPROCESSING.normalise(frames[0]["input"]), samples(tmp_path)[0]["input"]
    )


def test_wordnet_folders_keep_imagenet_indices(tmp_path):
    assert imagenet_ids() == ImageNetInfo().label_names()
    found = samples(images(tmp_path, "n01443537/a.png", "n15075141/b.png"))
    assert found.class_indices(1000).tolist() == [1, 999]
    assert found[:1].class_indices(1000).tolist() == [1]
    assert found.class_indices(2).tolist() == [0, 1]


def test_folders_that_are_no_classes_give_no_labels(tmp_path, caplog):
    found = samples(images(tmp_path, "monday/a.png", "tuesday/b.png", "c.png"))
    assert found.class_indices(5) is None
    assert "--labels" in caplog.text
    with pytest.raises(InputError, match=r"c\.png has no label"):
        found.class_indices(2)


@pytest.mark.parametrize(
    ("labels", "classes", "names"),
    [
        (["cat", "dgo"], 2, ["cat", "dog"]),
        (["0", "5"], 5, None),
        ([str(n) for n in range(1, 13)], 12, None),
        (["crane", "dog"], 3, ["crane", "crane", "dog"]),
    ],
)
def test_doubtful_labels_are_refused(labels, classes, names):
    with pytest.raises(InputError, match="not among the model's"):
        class_indices(labels, classes, names, strict=False)


def test_indices_may_be_written_as_floats():
    assert class_indices(["03", "1.0", "1.2e+01"], 20, None, strict=True).tolist() == [3, 1, 12]


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    return images(tmp_path_factory.mktemp("listed"), "my pets/a, 1.jpg", "é.PNG")


@given(
    mark=st.sampled_from(["", "\ufeff"]),
    header=st.sampled_from([[], ["path label"], ["# photos", ""]]),
    separator=st.sampled_from([" ", "\t", "   ", ",", ", ", ";"]),
    quote=st.sampled_from(["", '"']),
    slash=st.sampled_from("/\\"),
    ending=st.sampled_from(["\n", "\r\n", " \r\n\r\n"]),
)
def test_lists_as_people_save_them(listed, mark, header, separator, quote, slash, ending):
    rows = [(f"my pets{slash}a, 1.jpg", "great dane"), ("é.PNG", "cat")]
    lines = [separator.join(quote + cell + quote for cell in row) for row in rows]
    (listed / "list.txt").write_bytes((mark + ending.join(header + lines) + ending).encode())
    found = read_image_list(listed / "list.txt")
    assert found.images == [listed / "my pets/a, 1.jpg", listed / "é.PNG"]
    assert found.labels == ["great dane", "cat"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é.PNG 0\ngone.png 1".encode(), "line 2: there is no"),
        ("é.PNG 0\né.PNG".encode(), "line 2: give a label on every line"),
        ("é.PNG 0\nnonsense".encode(), "line 2: write"),
        ("é.PNG 0".encode("utf-16"), "save it as UTF-8"),
        (b"", "names no images"),
    ],
)
def test_bad_lists_name_the_line(listed, content, message):
    (listed / "bad.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        samples(listed / "bad.txt")


def test_nothing_to_read_is_refused(tmp_path):
    for source, message in (
        (tmp_path, "no images"),
        (tmp_path / "x", "no file"),
        ([], "no samples"),
    ):
        with pytest.raises(InputError, match=message):
            samples(source)


def test_tensor_files(tmp_path):
    np.save(tmp_path / "all.npy", STACK.astype(np.float64))
    np.savez_compressed(tmp_path / "all.npz", images=STACK, labels=[4, 3, 2, 1, 0])
    (tmp_path / "each").mkdir()
    for index, sample in enumerate(STACK):
        np.save(tmp_path / "each" / f"{index}.npy", sample)
    for name in ("all.npy", "all.npz", "each"):
        assert np.array_equal(stacked(samples(tmp_path / name)), STACK)
    assert samples(tmp_path / "all.npy")[0]["input"].dtype == np.float32
    assert samples(tmp_path / "all.npz").class_indices(9).tolist() == [4, 3, 2, 1, 0]


def test_several_inputs_go_by_name_or_order(tmp_path):
    inputs, ids = [IMAGE, InputSpec("id", (1,), "int64")], np.arange(5)
    np.savez(tmp_path / "both.npz", id=ids, input=STACK)
    for source in (
        tmp_path / "both.npz",
        {"id": ids, "input": STACK},
        zip(STACK, ids, strict=True),
    ):
        found = samples(source, inputs)
        assert np.array_equal(stacked(found), STACK)
        assert np.array_equal(stacked(found, "id"), ids)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (STACK.transpose(0, 2, 3, 1), "takes Nx3x4x4"),
        (STACK.astype(np.uint8), "preprocessed already"),
        (STACK * np.nan, r"\[0\] holds NaN"),
        (STACK[:0], "at least 1"),
        (np.array([None]), "cannot read"),
    ],
)
def test_wrong_tensors_are_refused(array, message, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(InputError, match=message):
        list(samples(tmp_path / "x.npy"))


def test_iterables_can_be_counted_and_read_again():
    dataset = torch.utils.data.TensorDataset(torch.tensor(STACK), torch.arange(5))
    loader = torch.utils.data.DataLoader(dataset, 2)
    for source in (STACK, iter(STACK), (x[None] for x in STACK), loader):
        found = samples(source)
        assert len(found) == 5
        assert np.array_equal(stacked(found), STACK)
        assert np.array_equal(stacked(found[3:]), STACK[3:])
    assert found.class_indices(5).tolist() == [0, 1, 2, 3, 4]
    scratch = found.items[0].scratch.path
    del found
    assert not scratch.exists()


def test_shared_images_are_told_by_content(tmp_path):
    first = samples(images(tmp_path / "first", "a.png", "b.png"))
    shutil.copy(tmp_path / "first/b.png", images(tmp_path / "second", "c.png") / "renamed.png")
    assert first.without(samples(tmp_path / "second")) == first[:1]
    assert first.without(samples([tmp_path / "first/a.png"])) == first[1:]
    assert set(first.shuffled(1).items) == set(first.items)


def test_splits_are_no_classes(tmp_path):
    flat = images(tmp_path / "flat", "train/a.png", "val/b.png")
    assert samples(flat).class_indices(2) is None
    nested = images(tmp_path / "nested", "train/dog/a.png", "train/cat/b.png", "val/dog/c.png")
    assert [item.label for item in samples(nested).items] == ["cat", "dog", "dog"]
    vehicles = images(tmp_path / "vehicles", "bus/a.png", "train/b.png")
    assert samples(vehicles).class_indices(2).tolist() == [0, 1]


def test_two_levels_of_folders_need_class_names(tmp_path):
    images(tmp_path, *(f"{day}/{pet}/a.png" for day in ("mon", "tue") for pet in ("cat", "dog")))
    with pytest.raises(InputError, match="could be the folders mon, tue or, inside them, cat, dog"):
        samples(tmp_path).class_indices(2)
    named = open_samples(tmp_path, [IMAGE], PREPROCESSING, ["dog", "cat"])
    assert named.class_indices(2, ["dog", "cat"]).tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        (range(1, 5), 5, "count from 0 or from 1"),
        (range(11), 12, "as numbers or as text"),
        ([0, 1, 3], 4, [0, 1, 3]),
        ([1, 2, 3], 3, [0, 1, 2]),
        ([207, 281], 1000, [207, 281]),
    ],
)
def test_numbered_folders_with_a_class_missing(folders, classes, expected):
    labels = list(map(str, folders))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            class_indices(labels, classes, None, strict=False)
    else:
        assert class_indices(labels, classes, None, strict=False).tolist() == expected


@given(
    columns=st.permutations(["path", "fold", "label", "width"]),
    separator=st.sampled_from([",", ";", "\t", ", "]),
    index=st.sampled_from([None, "", "Unnamed: 0"]),
    case=st.sampled_from([str.lower, str.title]),
)
def test_a_header_names_the_columns(listed, columns, separator, index, case):
    rows = [
        {"path": "é.PNG", "fold": "0", "label": "1", "width": "6"},
        {"path": '"my pets/a, 1.jpg"', "fold": "1", "label": "0", "width": "6"},
    ]
    lines = [list(map(case, columns)), *([row[name] for name in columns] for row in rows)]
    if index is not None:
        lines = [[first, *line] for first, line in zip([index, "0", "1"], lines, strict=True)]
    (listed / "table.csv").write_text("\n".join(map(separator.join, lines)), encoding="utf-8")
    found = read_image_list(listed / "table.csv")
    assert (found.images[0].name, found.labels) == ("é.PNG", ["1", "0"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,path/1,A/0,A", [1, 0]),
        ("path,fold,label/(file),(count),(index)/A,0,1/A,1,0", [1, 0]),
        (",path/0,A/1,A", None),
        ("path,fold/A,0/A,1", None),
        ("image,species,fold/A,dog,0/A,cat,0", [1, 0]),
        ("path,cat,dog/A,0,1/A,1,0", [1, 0]),
        ("path,fold,cat,dog/A,1,0,1/A,1,0,1", [1, 1]),
        ("path,class_id,class_name/A,1,dog/A,0,cat", [1, 0]),
        ("path,dog,cat/A,0,1/A,1,0", "columns' order"),
        ("path,cat,dog/A,1,1/A,1,0", "could be the label"),
        ("path,breed,colour/A,0,1/A,1,2", "could be the label"),
        ("A,0,1/A,1,0", "add a header"),
        ("path,fold,label/A,0,1/A,1", "line 3: it has 2 columns"),
    ],
)
def test_tables_are_read_by_name_or_refused(listed, text, expected):
    file = listed / "table.csv"
    file.write_text(text.replace("/", "\n").replace("A", "é.PNG"), encoding="utf-8")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            samples(file).class_indices(2)
    else:
        found = samples(file).class_indices(2)
        assert (found if found is None else found.tolist()) == expected


def test_class_names_in_the_form_of_imagenets_index(tmp_path):
    file = tmp_path / "imagenet_class_index.json"
    file.write_text('{"1": ["n01443537", "goldfish"], "0": ["n01440764", "tench"]}')
    assert read_class_names(file) == ("tench", "goldfish")


def test_tensors_that_no_image_can_become_are_refused():
    frames = np.random.RandomState(0).randint(0, 256, (2, 16, 16, 3), np.uint8)
    spec, pixels = InputSpec("input", (1, 3, 16, 16)), np.moveaxis(frames, -1, 1).astype(np.float32)
    assert len(samples(PREPROCESSING.normalise(frames), [spec])) == 2
    for raw in (pixels, pixels / 255):
        with pytest.raises(InputError, match=r"stated preprocessing.*--mean and --std"):
            samples(raw, [spec])
    takes_pixels = Preprocessing((16, 16), (0.0,) * 3, (1 / 255,) * 3)
    assert len(open_samples(pixels, [spec], takes_pixels)) == 2
    with pytest.raises(InputError, match="stated preprocessing"):
        open_samples(
            PREPROCESSING.normalise(frames), [spec], Preprocessing((16, 16), (0,) * 3, (1,) * 3)
        )
