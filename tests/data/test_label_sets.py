import numpy as np
import pytest
from annotated import samples, write
from hypothesis import given
from hypothesis import strategies as st

from hvexport import InputError

NAMES = ["cat", "hot dog", "sky"]


def table(folder, text):
    for name in "AB":
        write(folder / f"{name}.png")
    text = text.replace("/", "\r\n").replace("A", "A.png").replace("B", "B.png")
    return samples(write(folder / "labels.csv", text))


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("path,cat,hot_dog,sky/A,1,0,1/B,0,1,0", None),
        (
            "sky,path,fold,Cat,hot dog,rain/True,A,3,True,False,True/False,B,1,False,True,True",
            NAMES,
        ),
        ("path,labels/A,cat|sky/B,hot dog", NAMES),
        ("path,labels/A,sky;cat/B,hot dog", None),
        ('path,tags/A,"sky, cat"/B,hot dog', NAMES),
        ("path,labels/A,\"['cat', 'sky']\"/B,['hot dog']", NAMES),
        ("path,labels/A,cat sky/B,hot dog", NAMES),
        ("path,labels/A,cat sky/B,hot_dog", None),
        ("A 0 2/B 1", None),
        ("A 1 0 1/B 0 1 0", NAMES),
    ],
)
def test_each_spelling_gives_the_same_labels(tmp_path, text, names):
    found = table(tmp_path, text)
    assert found.label_sets(3, names).tolist() == [[1, 0, 1], [0, 1, 0]]
    assert found[1:].label_sets(3, names).tolist() == [[0, 1, 0]]


@pytest.mark.parametrize("text", ["path,labels/A,/B,cat sky", "path,id,labels/A,7,/B,8,cat sky"])
def test_an_empty_cell_is_an_image_of_no_class(tmp_path, text):
    found = table(tmp_path, text)
    assert found.label_sets(3, NAMES).tolist() == [[0, 0, 0], [1, 0, 1]]
    with pytest.raises(InputError, match="a label on every line"):
        found.class_indices(3, NAMES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,labels/A,cat|cow/B,sky", "'cow': not among"),
        ("A 0 3/B 0", "'3': not among"),
        ("path,k,l,m,n/A,1,1,0,0/B,0,0,0,0", "4 class columns"),
        ("A 1 0 1 0/B 0 1 0 0", "has 4 flags"),
    ],
)
def test_labels_that_do_not_fit(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        table(tmp_path, text).label_sets(3, NAMES)


def test_class_folders_give_one_label_each(tmp_path):
    for name in ("a/1.png", "b/1.png", "b/2.png"):
        write(tmp_path / name)
    assert samples(tmp_path)[1:].label_sets(2, None).tolist() == [[0, 1], [0, 1]]
    assert samples(tmp_path / "b").label_sets(2, None) is None


@given(rows=st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=2, max_size=5))
def test_flags_survive_a_table_and_a_tensor_file(tmp_path, rows):
    lines = [",".join(["A", *map(str, row)]) for row in rows]
    found = table(tmp_path, "/".join(["path,m,l,k", *lines]))
    assert found.label_sets(3, None).tolist() == rows
    assert found.category_names(3) == ["m", "l", "k"]
    np.savez(tmp_path / "set.npz", input=np.zeros((len(rows), 3, 8, 8), "f4"), labels=rows)
    assert samples(tmp_path / "set.npz").label_sets(3, None).tolist() == rows
