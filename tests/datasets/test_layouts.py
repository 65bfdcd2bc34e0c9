"""Data sets as tools export them, and folders whose roles their names and nesting must tell."""

import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.layouts import (
    CLASSES,
    IMAGES,
    as_csv,
    as_lines,
    labels_of,
    of,
    read,
    write,
    write_zip,
)
from trustlora.datasets.listing import read_listing
from trustlora.errors import InvalidInput

SPLITS = ("train", "val", "test")
CARD = """---
dataset_info:
  features:
  - name: image
    dtype: image
  - name: label
    dtype:
      class_label:
        names:
          '0': cat
          '1': ship
          '2': truck
---
# Things
"""


def pictures(pattern, images=IMAGES, **names):
    """Each file holds its own split and id, which shows whether the right one was found."""
    return {
        pattern.format(split=names.get(split, split), id=id, label=label): f"{split} {id}"
        for split, id, label in images
    }


def expected(images=IMAGES, has_splits=True):
    found = [(f"{split} {id}", label, split if has_splits else None) for split, id, label in images]
    return sorted(found, key=str)


def per_split(pattern, text, splits=SPLITS, **names):
    return {pattern.format(split=names.get(own, own)): text(of(own)) for own in splits}


def metadata_csv(images):
    return as_csv(["file_name", "label"], *([f"{id}.jpg", label] for _, id, label in images))


def numbered_lines(images):
    return as_lines({"file_name": f"{i}.jpg", "label": CLASSES.index(c)} for _, i, c in images)


def one_hot(images):
    rows = [f"{id}.jpg, " + ", ".join(str(int(c == own)) for c in CLASSES) for _, id, own in images]
    return "\n".join(["filename, cat, ship, truck", *rows])


def id_csv(images):
    return as_csv(["id", "breed"], *([id, label] for _, id, label in images))


def cvat(images, subsets):
    return (
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta><task>'
        "<labels><label><name>unused</name></label></labels></task></meta>\n"
        + "".join(
            f'<image id="{id}" name="{id}.jpg" {subsets.get(split, "")} width="8" height="8">'
            f'<box label="wheel" xtl="1" ytl="1" xbr="2" ybr="2"/>'
            f'<tag label="{label}" source="manual"></tag></image>\n'
            for split, id, label in images
        )
        + "</annotations>"
    )


def studio_task(image, *choices, cancelled=()):
    def annotation(label, was_cancelled):
        result = {"from_name": "kind", "type": "choices", "value": {"choices": [label]}}
        return {"completed_by": 1, "was_cancelled": was_cancelled, "result": [result]}

    return {
        "id": 1,
        "data": {"photo": image, "label": "as imported"},
        "annotations": [annotation(own, own in cancelled) for own in (*cancelled, *choices)],
        "predictions": [annotation("as predicted", False)],
    }


TRAIN, BOTH = of("train"), of("train", "val")
UPLOADS = [(f"/data/upload/3/0a1b2c3{id}-{id}.jpg", label) for _, id, label in TRAIN]
CVAT_SUBSETS = {"train": "default", "val": "Validation", "test": "Test"}

WITH_SPLITS = {
    "imagefolder": pictures("{split}/{label}/{id}.jpg", val="validation"),
    "metadata.csv": pictures("{split}/{id}.jpg") | per_split("{split}/metadata.csv", metadata_csv),
    "metadata.jsonl with ClassLabel": pictures("data/{split}/{id}.jpg", val="dev")
    | per_split("data/{split}/metadata.jsonl", numbered_lines, val="dev")
    | {"README.md": CARD},
    "one metadata.csv": pictures("{split}/{id}.jpg")
    | {
        "metadata.csv": as_csv(["file_name", "label"], *([f"{s}/{i}.jpg", c] for s, i, c in IMAGES))
    },
    "numbers in metadata, names in folders": pictures("{split}/{label}/{id}.jpg")
    | per_split("{split}/metadata.jsonl", numbered_lines),
    "captions in metadata": pictures("{split}/{label}/{id}.jpg")
    | {"train/metadata.csv": as_csv(["file_name", "text"], ["ship/1.jpg", "A ship."])},
    "roboflow one-hot": pictures("{split}/{id}.jpg", val="valid")
    | per_split("{split}/_classes.csv", one_hot, val="valid")
    | {"README.roboflow.txt": "Things - v1\nThis dataset was exported.\nIt includes 18 images.\n"},
    "cvat project": pictures("images/{split}/{id}.jpg", **CVAT_SUBSETS)
    | {"annotations.xml": cvat(IMAGES, {s: f'subset="{n}"' for s, n in CVAT_SUBSETS.items()})},
    "imagenet lists": pictures("images/{split} {id}.jpg")
    | per_split(
        "{split}.txt", lambda own: "".join(f'"{s} {i}".jpg {CLASSES.index(c)}\n' for s, i, c in own)
    )
    | {"synsets.txt": "\n".join(CLASSES)},
    "kaggle ids": pictures("{split}_images/{id}.png") | per_split("{split}.csv", id_csv),
    "kaggle doubled": pictures("{split}/{split}/{id}.png") | per_split("{split}Labels.csv", id_csv),
    "labels in a folder": pictures("{split}/{id}.jpg")
    | per_split("annotations/{split}.csv", metadata_csv),
    "seg_train": pictures("seg_{split}/seg_{split}/{label}/{id}.jpg"),
    "Training Set": pictures(
        "{split} Set/{label}/{id}.jpg", train="Training", val="Validation", test="Testing"
    ),
    "unlike names": pictures("{split}/{label}/{id}.jpg", train="BigTrain", val="val2017"),
    "images within splits": pictures("{split}set/images/{label}/{id}.jpg"),
    "short names": pictures("{split}/{label}/{id}.jpg", train="trn", val="calib", test="tst"),
    "HoldOut": pictures("{split}/{label}/{id}.jpg", test="HoldOut"),
    "held_out": pictures("{split}/{label}/{id}.jpg", test="held_out"),
    "one list for seg_train": pictures("seg_{split}/{id}.jpg")
    | {"l.csv": as_csv(["path", "label"], *([f"seg_{s}/{i}.jpg", c] for s, i, c in IMAGES))},
    "cat_train within cat": pictures("{label}/{label}_{split}/{id}.jpg"),
    "splits within classes": pictures("{label}/{split}/{id}.jpg"),
    "lists beside class folders": pictures("{label}/{split}{id}.jpg")
    | per_split(
        "{split}.txt",
        lambda own: "".join(f"{c}/{s}{i}.jpg {CLASSES.index(c)}\n" for s, i, c in own),
    ),
    "a list for train, folders for the rest": pictures("train/{id}.jpg", TRAIN)
    | pictures("{split}/{label}/{id}.jpg", of("val", "test"))
    | {"train.csv": id_csv(TRAIN)},
}
WITHOUT_SPLITS = {
    "class folders": pictures("{label}/{id}.jpg", TRAIN),
    "cvat task": pictures("images/{id}.jpg", TRAIN) | {"annotations.xml": cvat(TRAIN, {})},
    "labels in names": pictures("{label}.{id}.jpg", TRAIN),
    "numbers with classes.txt": pictures("{id}.jpg", TRAIN)
    | {"list.jsonl": numbered_lines(TRAIN), "classes.txt": "\n".join(CLASSES)},
    "a mapping": pictures("{id}.jpg", TRAIN)
    | {"labels.json": json.dumps({f"{id}.jpg": label for _, id, label in TRAIN})},
    "parts with their own labels": pictures("monday/{id}.jpg", TRAIN[:3])
    | pictures("tuesday/{id}.jpg", TRAIN[3:])
    | {"monday/_classes.csv": one_hot(TRAIN[:3]), "tuesday/_classes.csv": one_hot(TRAIN[3:])},
    "label studio csv": pictures("media/upload/3/0a1b2c3{id}-{id}.jpg", TRAIN)
    | {
        "project-3.csv": as_csv(
            ["annotation_id", "annotator", "created_at", "id", "image", "kind", "lead_time"],
            *([n, 1, "2024", 6 - n, url, label, 2.5] for n, (url, label) in enumerate(UPLOADS)),
            quoting=csv.QUOTE_NONNUMERIC,
        )
    },
    "label studio json, and the originals": pictures("photos/{id}.jpg", TRAIN)
    | {"export.json": json.dumps([studio_task(*own, own[1], cancelled=["x"]) for own in UPLOADS])},
    "label studio json-min, local files": pictures("my photos/{id}.jpg", TRAIN)
    | {
        "min.json": json.dumps(
            [
                {"image": f"/data/local-files/?d=my%20photos/{id}.jpg", "id": 9, "choice": label}
                for _, id, label in TRAIN
            ],
            indent=2,
        )
    },
}


@pytest.mark.parametrize("name", [*WITH_SPLITS, *WITHOUT_SPLITS])
def test_an_export_reads_alike_as_a_folder_within_others_and_as_a_zip(tmp_path, name):
    files = (WITH_SPLITS | WITHOUT_SPLITS)[name]
    wanted = expected() if name in WITH_SPLITS else expected(TRAIN, has_splits=False)
    wrapped = {f"archive/My things/{path}": content for path, content in files.items()}
    forks = {f"__MACOSX/{path}": b"\0\5" for path in wrapped} | {"archive/.DS_Store": b"\0"}
    write(tmp_path / "a", wrapped)
    for source in (
        tmp_path / "a/archive/My things",
        tmp_path / "a",
        write_zip(tmp_path / "plain.zip", files),
        write_zip(tmp_path / "macos.ZIP", wrapped | forks),
    ):
        found, notes = read(source)
        assert found == wanted
        assert "Skipped" not in notes


def test_tiny_imagenet(tmp_path):
    boxes = "".join(f"val_{id}.JPEG\t{label}\t0\t3\t44\t62\n" for _, id, label in of("val"))
    write(
        tmp_path,
        pictures("train/{label}/images/{label}_{id}.JPEG", TRAIN)
        | pictures("{split}/images/{split}_{id}.JPEG", of("val", "test"))
        | {f"train/{c}/{c}_boxes.txt": f"{c}_1.JPEG\t0\t1\t63\t58\n" for c in CLASSES}
        | {"val/val_annotations.txt": boxes, "wnids.txt": "\n".join(CLASSES)}
        | {"words.txt": "cat\ta cat, true cat\nship\tship\n"},
    )
    found, notes = read(tmp_path)
    assert found == expected(BOTH)
    assert "Skipped the split test" in notes
    assert read(tmp_path / "val")[0] == expected(of("val"), has_splits=False)
    assert read_listing(tmp_path, print).describe().splitlines()[1:] == [
        "  Layout:  train: a folder for each class; val/val_annotations.txt: labels in column 2",
        "  Classes: cat, ship, truck",
        "  Splits:  train 6, val 6",
    ]


def test_a_competitions_test_images_get_no_label_from_any_file(tmp_path):
    ids = [[id, 8] for _, id, _ in TRAIN]
    write(
        tmp_path,
        pictures("{split}/{id}.png", of("train", "test"))
        | {"train.csv": as_csv(["id", "label"], *([id, label] for _, id, label in TRAIN))}
        | {"test.csv": as_csv(["id", "site"], *ids)}
        | {"sample_submission.csv": as_csv(["id", "label"], *ids)},
    )
    found, notes = read(tmp_path)
    assert found == expected(TRAIN)
    assert "test.csv has no column `label`" in notes
    assert f"Skipped 6 images with no label in {tmp_path / 'test'}" in notes


def test_a_split_whose_labels_are_withheld_is_skipped(tmp_path):
    withheld = as_lines({"file_name": f"{id}.jpg", "label": -1} for _, id, _ in TRAIN)
    files = pictures("{split}/{id}.jpg", of("train", "test")) | {"README.md": CARD}
    write(tmp_path, files | {"train/metadata.jsonl": numbered_lines(TRAIN)})
    found, notes = read(write(tmp_path, {"test/metadata.jsonl": withheld}))
    assert found == expected(TRAIN)
    assert "Skipped the split" in notes


def test_a_dummy_class_of_test_images_is_skipped_unless_it_is_known(tmp_path):
    write(tmp_path, pictures("train/{label}/{id}.jpg", TRAIN) | {"test/unknown/1.jpg": ""})
    found, notes = read(tmp_path)
    assert found == expected(TRAIN)
    assert "has only unknown" in notes
    assert "unknown" in labels_of(tmp_path, ["unknown"])


def test_a_class_with_a_splits_name_is_pointed_out(tmp_path):
    assert "test as a class" in read(write(tmp_path, ["test/1.jpg", "apprentissage/1.jpg"]))[1]


@pytest.mark.parametrize("name", ["no_label", "Unlabeled"])
def test_a_tools_folder_for_no_label_is_skipped_unless_it_is_a_known_class(tmp_path, name):
    write(tmp_path, pictures("{label}/{id}.jpg", TRAIN) | {f"{name}/9.jpg": ""})
    found, notes = read(tmp_path)
    assert found == expected(TRAIN, has_splits=False)
    assert f"Skipped {tmp_path / name}" in notes
    assert name in labels_of(tmp_path, [name])


def test_label_studio_tasks_without_one_agreed_choice_are_named(tmp_path):
    tasks = [studio_task(f"{n}.jpg", "cat") for n in (1, 2, 3)]
    tasks += [studio_task("4.jpg", "cat", "ship"), studio_task("5.jpg", cancelled=["cat"])]
    write(tmp_path, pictures("{id}.jpg", TRAIN[:5]) | {"e.json": json.dumps(tasks)})
    found, notes = read(tmp_path / "e.json")
    assert [content for content, _, _ in found] == ["train 1", "train 2", "train 3"]
    assert f"item 4 of {tmp_path / 'e.json'}, with several labels" in notes
    assert f"item 5 of {tmp_path / 'e.json'}, with no label" in notes


@pytest.mark.parametrize(
    "classes",
    [
        ["train", "bus"],
        ["valid", "invalid"],
        ["train", "test_tube", "cup"],
        ["bullet_train", "freight_train"],
        ["test_positive", "test_negative"],
        ["A", "a"],
        ["cat"],
    ],
)
@pytest.mark.parametrize("within", ["", "train/"])
def test_classes_with_a_splits_word_stay_classes(tmp_path, classes, within):
    write(tmp_path, [f"{within}{name}/1.jpg" for name in classes])
    assert labels_of(tmp_path) == sorted(classes)


def test_classes_may_have_folders_of_their_own(tmp_path):
    write(tmp_path, ["ok/p1/1.jpg", "ok/p2/1.jpg", "dent/p2/2.jpg", "dent/p3/1.jpg", "rust/1.jpg"])
    assert labels_of(tmp_path) == ["dent", "ok", "rust"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train/1.jpg", "test/1.jpg"], "train has no labels.*CSV"),
        (["seg_train/1.jpg", "seg_test/1.jpg", "seg_pred/1.jpg"], "has no labels"),
        (["train/images/1.jpg"], "has no labels"),
        (["train_cat/1.jpg", "test_dog/1.jpg"], "look like splits"),
        (["train/cat/1.jpg", "train/dog/1.jpg", "new/1.jpg"], "may be one class beside new"),
        (["train/cat/1.jpg", "essai/cat/1.jpg"], "may be one class"),
        (["set/train/cat/1.jpg", "set/train/dog/1.jpg", "docs/1.jpg"], "may hold the classes cat"),
        (["a/cat/1.jpg", "a/dog/1.jpg", "b/cat/1.jpg", "b/dog/1.jpg"], "a, b each hold cat, dog"),
        (["data/train-00000-of-00001.parquet"], "parquet cannot be read"),
        (["train/1.jpg", "train/metadata.parquet"], "parquet cannot be read"),
        (["a/cat/1.jpg", "a/dog/1.jpg", "b/c/cat/1.jpg", "b/c/dog/1.jpg"], "a, b each hold"),
        (
            pictures("a/b/{id}.jpg", TRAIN) | {"a/b/_classes.csv": one_hot(TRAIN), "c/1.jpg": ""},
            "a has a label file, but some folders beside it do not",
        ),
        (["train.zip", "test1.zip"], "Unpack test1.zip, train.zip first"),
        (
            {"a/1.jpg": "", "a/2.jpg": "", "b/3.jpg": "", "b/4.jpg": ""}
            | {"l.csv": "id,label\n1,x\n2,y\n3,x\n4,y\n"},
            "the folders give the classes a, b, but l.csv gives x, y. Pass the file",
        ),
        (
            pictures("{id}.jpg", TRAIN) | {"old.csv": id_csv(TRAIN), "new.csv": id_csv(of("val"))},
            "Pass the file that is to be used",
        ),
        (
            pictures("{split}/{id}.jpg") | {"labels.csv": id_csv(TRAIN)},
            "names '.', which may be .*Write each path in full",
        ),
        (
            pictures("images_part_{id}/{id}.jpg", TRAIN)
            | {"l.csv": "image_id,dx,sex\n1,a,f\n2,b,m\n"},
            "columns image_id, dx, sex.*Rename that one to `label`",
        ),
        (
            pictures("{split}/{id}.jpg")
            | per_split("{split}.csv", id_csv)
            | {"test.csv": "id,label\n1,a,b\n"},
            "test.csv, line 2 has 3 cells",
        ),
        (
            {"images/1.jpg": "", "annotations.xml": "<annotations><image/></annotations>"},
            "no image with a tag",
        ),
    ],
)
def test_an_unclear_layout_is_refused_with_what_was_found(tmp_path, files, words):
    with pytest.raises(InvalidInput, match=words):
        read(write(tmp_path, files))


@pytest.mark.parametrize("classes", [["cat", "dog"], ["day", "night"]])
def test_stated_or_known_classes_settle_which_level_is_meant(tmp_path, classes):
    write(tmp_path, [f"{a}/{b}/1.jpg" for a in ("day", "night") for b in ("cat", "dog")])
    assert labels_of(tmp_path, classes) == classes
    assert labels_of(write(tmp_path, {"classes.txt": "\r\n".join(classes)})) == classes


def test_a_folder_beside_the_splits_is_named_and_does_not_train(tmp_path):
    extra = {"train_old/cat/7.jpg": "", "seg_pred/8.jpg": ""}
    found, notes = read(write(tmp_path, WITH_SPLITS["imagefolder"] | extra))
    assert found == expected()
    assert "train_old. If it is a split" in notes
    assert "seg_pred, such as 8.jpg" in notes


def test_class_folders_outrank_a_file_of_predictions_and_take_its_groups(tmp_path):
    rows = [[f"{label}/{id}.jpg", label, f"part {id}"] for _, id, label in TRAIN]
    write(
        tmp_path,
        WITHOUT_SPLITS["class folders"] | {"l.csv": as_csv(["path", "label", "group"], *rows)},
    )
    assert len({entry.group for entry in read_listing(tmp_path, print).entries}) == 6
    rows[0][1] = "cat"
    found, notes = read(write(tmp_path, {"l.csv": as_csv(["path", "label", "group"], *rows)}))
    assert found == expected(TRAIN, has_splits=False)
    assert "has other labels than the folders" in notes


def test_linked_splits_are_both_read_and_loops_end(tmp_path):
    write(tmp_path, pictures("{split}/{label}/{id}.jpg", of("train", "test")))
    (tmp_path / "val").symlink_to(tmp_path / "test")
    (tmp_path / "train/again").symlink_to(tmp_path / "train")
    splits = [split for _, _, split in read(tmp_path)[0]]
    assert [splits.count(own) for own in SPLITS] == [6, 6, 6]


def test_folders_too_deep_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="over 64 folders deep"):
        read(write(tmp_path, ["a/" * 80 + "1.jpg"]))


WORDS = {
    "train": ["train", "Training", "TRAIN", "entrainement"],
    "val": ["val", "valid", "Validation", "dev", "b"],
    "test": ["test", "Testing", "eval", "holdout", "prueba"],
}
FORMS = ["{0}", "{0} Set", "{0}_images", "seg_{0}/seg_{0}", "{0}2017", "x/{0}", "{0}/images"]


@settings(max_examples=150)
@given(
    st.fixed_dictionaries({split: st.sampled_from(words) for split, words in WORDS.items()}),
    st.lists(st.sampled_from(FORMS), min_size=3, max_size=3)
    | st.sampled_from(FORMS).map(lambda f: [f] * 3),
    st.sets(st.sampled_from(SPLITS), min_size=1),
    st.sampled_from(["{label}/{id}.jpg", "{label}/images/{id}.jpg", "{id}.jpg"]),
)
def test_a_split_never_becomes_a_class(tmp_path_factory, words, forms, splits, leaf):
    names = {own: form.format(words[own]) for own, form in zip(SPLITS, forms, strict=True)}
    images = [image for image in of(*splits) if int(image[1]) < 4]
    files = pictures("{split}/" + leaf, images, **names)
    if "label" not in leaf:
        files |= {
            f"{names[own]}/metadata.csv": metadata_csv([i for i in images if i[0] == own])
            for own in splits
        }
    try:
        found, notes = read(write(tmp_path_factory.mktemp("splits"), files))
    except InvalidInput as error:
        assert "classes.txt" in str(error)  # noqa: PT017
        return
    truth = {content: (label, split) for content, label, split in expected(images)}
    assert all(label == truth[content][0] for content, label, _ in found)
    assert len(found) == len(images) or "Skipped" in notes


@pytest.mark.parametrize("inner", [("cam1", "cam2"), ("2024-05-01", "2024-05-02")])
def test_cameras_and_dates_within_class_folders_are_no_classes(tmp_path, inner):
    write(tmp_path, {f"{label}/{own}/1.jpg": "" for label in ("ok", "dent") for own in inner})
    assert {entry.label for entry in read_listing(tmp_path, print).entries} == {"ok", "dent"}


@pytest.mark.parametrize("within", ["", "archive/", "train/"])
@pytest.mark.parametrize(
    "names",
    [
        ["trainset", "unseen"],
        ["Training_data", "Unseen_data"],
        ["cat", "dog", "holdout"],
        ["cat", "dog", "Held-Out"],
        ["cat", "dog", "Test Set"],
        ["fold1", "fold2"],
    ],
)
def test_a_flat_folder_that_can_only_be_a_split_is_refused_until_stated(tmp_path, names, within):
    write(tmp_path, [f"{within}{name}/1.jpg" for name in names])
    with pytest.raises(InvalidInput, match=r"looks like a split.*classes\.txt"):
        read(tmp_path)
    found, notes = read(write(tmp_path, {f"{within}classes.txt": "\n".join(names)}))
    assert ([label for _, label, _ in found], notes) == (sorted(names), "")


@pytest.mark.parametrize("within", ["", "train/"])
@pytest.mark.parametrize("name", ["val", "final_test", "train_pics", "images"])
def test_a_class_that_may_be_no_class_is_pointed_out_until_stated(tmp_path, name, within):
    write(tmp_path, [f"{within}{own}/1.jpg" for own in ("cat", "dog", name)])
    assert f"Reading {tmp_path / within / name} as a class" in read(tmp_path)[1]
    assert read(write(tmp_path, {f"{within}classes.txt": name}))[1] == ""


def test_a_class_in_two_splits_raises_no_doubt(tmp_path):
    write(tmp_path, [f"{a}/{b}/1.jpg" for a in ("train", "test") for b in ("valid", "invalid")])
    assert read(tmp_path)[1] == ""


@pytest.mark.parametrize("source", ["", "labels.csv"])
def test_test_images_that_would_train_are_pointed_out(tmp_path, source):
    files = pictures("{label}/{id}.jpg", TRAIN) | pictures("{label}/test/{id}.jpg", of("test"))
    rows = [[path, path.partition("/")[0]] for path in files]
    top = write(tmp_path / "test_data", files | {"labels.csv": as_csv(["path", "label"], *rows)})
    assert "folders named test are read like the others" in read(top / source)[1]
    assert "test_data are" not in read(tmp_path)[1]


@pytest.mark.parametrize("within", ["{label}", "{split}/{label}", "{label}/{split}"])
@pytest.mark.parametrize("masks", ["masks", "Lung Masks", "ground_truth"])
def test_masks_beside_a_classs_images_do_not_train(tmp_path, within, masks):
    images = IMAGES if "split" in within else TRAIN
    files = pictures(within + "/images/{id}.png", images)
    found, notes = read(write(tmp_path, files | pictures(f"{within}/{masks}/{{id}}.png", images)))
    assert found == expected(images, has_splits="split" in within)
    assert f"Skipped {len(images)} images with no label" in notes
    assert masks in notes


def test_a_set_for_segmentation_has_no_classes(tmp_path):
    write(tmp_path, [f"{a}/{b}/1.png" for a in ("train", "test") for b in ("images", "masks")])
    with pytest.raises(InvalidInput, match="images has no labels"):
        read(tmp_path)


def test_mask_is_a_class_like_any_other(tmp_path):
    assert labels_of(write(tmp_path, ["mask/1.jpg", "no_mask/1.jpg"])) == ["mask", "no_mask"]


def test_pictures_of_a_format_that_is_not_read_are_named(tmp_path):
    write(tmp_path, ["cat/1.jpg", "dog/1.jpg", "bird/1.DCM", "bird/2.jp2", "bird/notes.md"])
    assert f"2 pictures of a format that is not read in {tmp_path / 'bird'}" in read(tmp_path)[1]
    with pytest.raises(InvalidInput, match=r"format of 1\.DCM is not read"):
        read(tmp_path / "bird")
