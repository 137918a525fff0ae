import logging

import pytest

from frugalconv import UsageError
from frugalconv.data import DataSchema, load_manifest


@pytest.fixture
def write_csv(tmp_path):
    def write(*lines, name="labels.csv"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("\n".join(lines) + "\n")
        return tmp_path / name

    return write


@pytest.fixture
def scans(write_files):
    return write_files("part_1/a.png", "part_1/b 2.png", "part_2/c.jpg")


LABELS = {"part_1/a.png": "cat", "part_1/b 2.png": "dog", "part_2/c.jpg": "cat"}


@pytest.mark.parametrize(
    "lines",
    [
        ["path,label", "part_1/a.png,cat", "./part_1/b 2.png,dog", "part_2/c.jpg,cat"],
        ["File;Class", r"part_1\a.png;cat", r"C:\Users\me\scans\part_1\b 2.PNG;dog", "/mnt/part_2/c.jpg;cat"],
        ["image_id,breed", "a,cat", "b 2,dog", "c,cat"],
        [",breed,name", "0,cat,a.png", "1,dog,b 2.png", "2,cat,c.jpg"],
        ["a.png,cat", "b 2.png,dog", "c.jpg,cat"],
        ["a,cat", "b 2,dog", "c,cat"],
        ["image,cat,dog", "a,1.0,0.0", "b 2,0.0,1.0", "c,1.0,0.0"],
        ["id,file,classID,class,age", "a,a.png,0,cat,1", "b 2,b 2.png,1,dog,2", "c,c.jpg,0,cat,2"],
    ],
)
def test_manifest_is_read_directly_and_from_its_directory(scans, write_csv, list_samples, lines):
    assert list_samples(write_csv(*lines)) == list_samples(scans) == {"all": LABELS}


def test_roles_are_logged_stored_and_reused(scans, write_csv, caplog):
    caplog.set_level(logging.INFO, "frugalconv")
    path = write_csv(
        "lesion_id,image_id,dx,site,Split", "L1,a,nv,arm,train", "l1,b 2,mel,leg,Training", "L2,c,nv,leg,test"
    )
    manifest = load_manifest(path, "classify")
    assert {name: list(ids) for name, ids in manifest.groups.items()} == {
        "train": ["l1", "l1"],
        "test": ["l2"],
    }
    assert "path: 'image_id'; label: 'dx'; group: 'lesion_id'; split: 'Split'; ignored: 'site'" in caplog.text

    schema = load_manifest(path, "classify", schema=DataSchema(label_column=4, group_column="dx")).schema
    later = load_manifest(write_csv("site,label,dx,image_id", "arm,x,nv,c"), "classify", schema=schema)
    assert (list(later.splits["all"].targets), list(later.groups["all"])) == (["arm"], ["nv"])


def test_audio_manifest_in_a_metadata_directory_groups_by_source_recording(write_files, write_csv):
    root = write_files("audio/1.wav", "audio/2.wav", "audio/3.wav", "overview.gif")
    path = write_csv(
        "filename,fold,target,category,src_file",
        *("1.wav,1,0,dog,70", "2.wav,1,0,dog,70", "3.wav,2,1,rain,81"),
        name="meta/clips.csv",
    )
    for source in (root, path):
        manifest = load_manifest(source, "classify")
        assert (manifest.kind, list(manifest.splits["all"].targets)) == ("audio", ["dog", "dog", "rain"])
        assert list(manifest.groups["all"]) == ["70", "70", "81"]


def test_competition_layout_skips_unlabeled_test_files(write_files, write_csv, list_samples, caplog):
    write_files("train/0.png", "train/1.png", "train/2.png", "test/0.png")
    write_csv("id,label", "1,1", "0,1.0", "2,0", name="train.csv")
    write_csv("id", "0", name="test.csv")
    write_csv("id,label", "0,0", name="sample_submission.csv")
    assert list_samples() == {"train": {"train/1.png": "1", "train/0.png": "1", "train/2.png": "0"}}
    assert "test/0.png" in caplog.text
    assert "sample_submission.csv" in caplog.text


def test_unlisted_files_are_named_and_identical_copies_are_one_file(scans, write_csv, list_samples, caplog):
    (scans / "part_2/a.png").write_bytes((scans / "part_1/a.png").read_bytes())
    assert list_samples(write_csv("id,label", "a,cat")) == {"all": {"part_1/a.png": "cat"}}
    assert "part_1/b 2.png" in caplog.text


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["path,label", "a.png,cat", "z.png,dog"], "line 3: no image or audio file matches 'z.png'"),
        (["path,label", "a.png,cat", "part_2/b 2.png,dog"], "line 3: no image"),
        (
            ["path,label", "a.png,cat", "", "part_1/a.png,dog"],
            "line 4: .*a.png is already listed in .* line 2",
        ),
        (["path,label", "a.png,cat", "c.jpg,"], r"line 3: column 2 \('label'\) is empty"),
        (["path,label", "a.png,cat", "c.jpg,#N/A"], "line 3: '#N/A' denotes a missing label"),
        (["path,label", "a.png,1", "c.jpg,0.5"], "line 3: the label 0.5"),
        (["path,label,subject", "a.png,cat,1", "c.jpg,dog,"], r"line 3: column 3 \('subject'\) is empty"),
        (["path,label,split", "a.png,cat,train", "c.jpg,dog,1"], "line 3: .* must be train, val or test"),
        (["id,label", "a,cat", "twin,dog"], "line 3: 'twin' matches both"),
        (["path,age,sex", "a.png,1,f", "c.jpg,2,m"], "set label_column to one of 'age', 'sex'"),
        (["path,label,class", "a.png,x,p", "c.jpg,x,q"], "may hold the labels: set label_column"),
        (["left,right,label", "a.png,c.jpg,cat"], "name different files: set ignore_columns"),
    ],
)
def test_invalid_manifest_is_rejected(scans, write_files, write_csv, lines, message):
    write_files("part_1/twin.png", "part_2/twin.png")
    for source in (write_csv(*lines), scans):
        with pytest.raises(UsageError, match=message):
            load_manifest(source, "classify")


def test_parts_are_not_classes_beside_a_table_that_names_no_files(scans, write_csv):
    write_csv("id,label", "x,cat", "y,dog")
    with pytest.raises(UsageError, match="'part_1' and 'part_2' do not look like classes"):
        load_manifest(scans, "classify")


def test_manifest_beside_class_directories(write_files, write_csv, list_samples):
    root = write_files("cat/a.png", "cat/b.png", "dog/c.png")
    by_directory = {"all": {"cat/a.png": "cat", "cat/b.png": "cat", "dog/c.png": "dog"}}
    for lines in (["file,width", "a.png,3", "gone.png,4"], ["file,class,left", "a.png,0,1", "a.png,0,9"]):
        write_csv(*lines)
        assert list_samples() == by_directory

    write_csv("file,PatientID", "c.png,2", "a.png,1", "b.png,2")
    assert list_samples() == by_directory
    assert list(load_manifest(root, "classify").groups["all"]) == ["1", "2", "2"]
    write_csv("file,PatientID", "c.png,2", "a.png,1")
    with pytest.raises(UsageError, match=r"b\.png has no group"):
        list_samples()

    write_csv("file,label", "a.png,cat", "b.png,dog", "c.png,dog")
    with pytest.raises(UsageError, match="line 3: the label 'dog' disagrees with the class directory 'cat'"):
        list_samples()
    assert list_samples(label_column="label")["all"]["cat/b.png"] == "dog"
    assert list_samples(version=1) == by_directory


@pytest.mark.parametrize(
    "lines",
    [
        ["mask,image,patient", "truth/x.png,scans/1.png,A", "truth/y.png,scans/2.png,B"],
        ["input,output,patient", "scans/1.png,truth/x.png,A", "scans/2.png,truth/y.png,B"],
    ],
)
def test_segmentation_manifest_pairs_images_and_masks(write_files, write_csv, list_samples, lines):
    root = write_files("scans/1.png", "scans/2.png", "truth/x.png", "truth/y.png")
    for source in (write_csv(*lines), root):
        assert list_samples(source, "segment") == {
            "all": {"scans/1.png": "truth/x.png", "scans/2.png": "truth/y.png"}
        }


def test_manifest_adds_splits_to_mask_directories(write_files, write_csv, list_samples):
    write_files("images/a.png", "images/b.png", "masks/a.png", "masks/b.png")
    write_csv("id,split", "a,test", "b,train")
    assert list_samples(task="segment") == {
        "test": {"images/a.png": "masks/a.png"},
        "train": {"images/b.png": "masks/b.png"},
    }


def test_table_of_features_that_names_its_source_files_is_not_a_manifest(scans, write_csv):
    header = ",".join(["filename", *(f"f{index}" for index in range(60)), "label"])
    rows = [",".join([name, *["0.5"] * 60, label]) for name, label in LABELS.items()]
    assert load_manifest(write_csv(header, *rows), "classify").kind == "tables"


def test_setting_that_the_source_cannot_use_is_rejected(write_files, write_csv):
    root = write_files("classes/a/1.png", "classes/b/2.png", "new/3.png")
    path = write_csv("path,kind,size", "new/3.png,a,1")
    for source, settings, message in [
        (root / "classes", {"label_column": "kind"}, "label_column='kind' applies only to tables or a CSV"),
        (root / "classes", {"channel_axis": 1}, "channel_axis=1 applies only to arrays"),
        (root, {"label_column": "kind", "window": 8}, "window=8 applies only to tables"),
        ("digits", {"group_column": 1}, "digits is read as a built-in dataset"),
        (path, {"label_column": "knid"}, "Did you mean 'kind'"),
    ]:
        with pytest.raises(UsageError, match=message):
            load_manifest(source, "classify", schema=DataSchema(**settings))
    # It may apply to the test data alone, and a stored run may be evaluated on another layout.
    manifest = load_manifest(root / "classes", "classify", path, DataSchema(label_column="kind"))
    assert list(manifest.splits["test"].targets) == ["a"]
    assert load_manifest(root / "classes", "classify", schema=manifest.schema).kind == "images"
