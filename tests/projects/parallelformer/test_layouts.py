"""Each layout reads back what was written, and nothing is guessed or dropped in silence."""

import functools
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.errors import UserError
from projects.parallelformer import configs
from tests.projects.parallelformer import sets
from tests.projects.parallelformer.sets import load, random_set, stored_clips
from third_party import ntu, skeleton_sets

WRITERS = {
    "TMVC": sets.write_folders,
    "MTVC": functools.partial(sets.write_folders, axes="MTVC"),
    "CTVM": functools.partial(sets.write_folders, axes="CTVM"),
    "stgcn": sets.write_stgcn,
    "stgcn with .npy labels": functools.partial(sets.write_stgcn, label_suffix=".npy"),
    "pyskl": sets.write_pyskl,
    "mmaction": sets.write_mmaction_lists,
    "npz": sets.write_npz,
}
PACKED_WITH_INTEGER_LABELS = {
    "stgcn": sets.write_stgcn,
    "pyskl": sets.write_pyskl,
    "npz": functools.partial(sets.write_npz, one_hot=False),
}


def centred_by_hand(joints):
    return joints - joints[0, 0, 1]


def assert_reads_back(found, splits, expected_of=centred_by_hand):
    assert found.splits.keys() == {"train", "test"}
    for split, examples in splits.items():
        source = found.splits[split]
        # Class folders are read class by class, and packed files in their own order.
        order = np.argsort(source.class_labels(), kind="stable")
        written = sorted(examples, key=lambda example: example.label)
        assert source.class_labels()[order].tolist() == [example.label for example in written]
        for row, example in zip(order, written, strict=True):
            np.testing.assert_array_equal(stored_clips(source)[row], expected_of(example.joints))


@pytest.mark.parametrize("layout", WRITERS)
@settings(max_examples=6)
@given(seed=st.integers(0, 99), frames=st.sampled_from([4, 7, 25, 40]), bodies=st.integers(1, 2))
def test_a_set_reads_back_the_same_from_every_layout(tmp_path_factory, layout, seed, frames, bodies):
    splits = random_set(seed, frames=frames, bodies=bodies)
    root = WRITERS[layout](tmp_path_factory.mktemp("set"), splits)
    found = load(root, axes=layout if layout in ("MTVC", "CTVM") and bodies == 2 else "")
    assert_reads_back(found, splits, np.asarray if layout == "npz" else centred_by_hand)
    assert not found.passed_over


@settings(max_examples=10)
@given(letters=st.permutations("TMVC") | st.permutations("TVC"))
def test_any_axis_order_can_be_given(tmp_path_factory, letters):
    axes = "".join(letters)
    splits = random_set(frames=3)
    root = sets.write_folders(tmp_path_factory.mktemp("set"), splits, axes)
    assert_reads_back(load(root, axes=axes), splits)


@pytest.fixture
def read_back(tmp_path):
    """An array of 20 joints → the clip that is read from its .npy file, with so many bodies."""

    def read(array, bodies):
        np.save(tmp_path / "clip.npy", array)
        config = configs.defaults(skeleton={"name": "nw_ucla", "bodies": bodies})
        return sets.read_clip(tmp_path / "clip.npy", config)

    return read


def test_one_array_is_arranged_from_each_known_order(read_back):
    clip = np.random.default_rng(0).normal(size=(7, 2, 20, 3)).astype(np.float32)
    clip[0, 0, 1] = 0  # It is centred already.
    padded_rows = np.concatenate([clip, np.zeros_like(clip)]).reshape(14, -1)
    for array in (clip, padded_rows):
        np.testing.assert_array_equal(read_back(array, 2), clip)
    one_flat_body = np.zeros_like(clip)
    one_flat_body[:, 0, :, :2] = clip[:, 0, :, :2]
    np.testing.assert_array_equal(read_back(clip[:, 0, :, :2], 2), one_flat_body)
    for array in (clip[:, :1].transpose(3, 0, 2, 1), clip[:, :1].swapaxes(0, 1)):
        np.testing.assert_array_equal(read_back(array, 1), clip[:, :1])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((7, 2, 17, 3)), "20 joints"),
        (np.ones((7, 20, 3, 2)), "data.axes"),
        (np.full((7, 20, 3), np.nan), "not finite"),
        (np.zeros((7, 20, 3)), "no body"),
        (np.arange(560.0).reshape(2, 7, 20, 2), "MTVC or CTVM.*data.axes"),
    ],
)
def test_an_array_that_does_not_fit_or_has_two_readings_is_refused(read_back, array, message):
    with pytest.raises(UserError, match=message):
        read_back(array, 2)


@pytest.mark.parametrize("axes", ["MTVC", "CTVM"])
def test_a_set_that_two_axis_orders_fit_is_refused(tmp_path, axes):
    with pytest.raises(UserError, match=r"MTVC or CTVM.*data.axes"):
        load(sets.write_folders(tmp_path, random_set(bodies=2), axes))


def test_stgcns_axis_order_is_not_taken_if_it_makes_a_crowd(tmp_path):
    sets.write_stgcn(tmp_path, random_set())
    np.save(tmp_path / "train_data.npy", np.ones((4, 2, 9, 25, 3)))
    with pytest.raises(UserError, match=r"data.axes"):
        load(tmp_path)


@pytest.mark.parametrize("layout", ["TMVC", "stgcn", "pyskl", "npz"])
def test_a_second_person_is_dropped_only_on_request(tmp_path, layout):
    root = WRITERS[layout](tmp_path, random_set(bodies=2))
    with pytest.raises(UserError, match=r"skeleton.bodies=2.*skeleton.drop_bodies"):
        load(root, skeleton={"bodies": 1})
    found = load(root, skeleton={"bodies": 1, "drop_bodies": True})
    assert len(found.passed_over["clips' further bodies"]) == 6


def test_further_channels_gaps_and_other_files_are_counted_and_named(tmp_path):
    splits = random_set(channels=4)
    splits["train"][1].joints[3:5] = 0
    sets.write_folders(tmp_path, splits, "TVC")
    (tmp_path / "train/0/video.mp4").touch()
    passed_over = load(tmp_path).passed_over
    assert len(passed_over["clips' further channels"]) == 6
    assert passed_over["clips' empty frames"] == [f"{tmp_path}/train/1/train_clip1.npy"]
    assert passed_over["files of other kinds"] == [f"{tmp_path}/train/0/video.mp4"]


def test_a_third_tracked_body_is_counted_and_named(tmp_path):
    standing = random_set(frames=14, bodies=3)["train"][0].joints * [0.1, 1, 0.1]
    ntu.write_skeleton(tmp_path / "S001C001P001R001A001.skeleton", standing[:, :2])
    ntu.write_skeleton(tmp_path / "S001C001P003R001A002.skeleton", standing)
    passed_over = load(tmp_path, dataset="ntu", skeleton={"bodies": 2}).passed_over
    assert passed_over == {"recordings' stray bodies": [f"{tmp_path}/S001C001P003R001A002.skeleton"]}


def test_further_arrays_of_an_npz_are_named(tmp_path):
    sets.write_npz(tmp_path, random_set(), x_val=np.ones(3))
    assert load(tmp_path).passed_over == {"arrays of the .npz file": ["x_val"]}


@pytest.mark.parametrize("layout", PACKED_WITH_INTEGER_LABELS)
def test_labels_that_count_from_one(tmp_path, layout):
    splits = random_set()
    shifted = {
        split: [example._replace(label=example.label + 1) for example in examples]
        for split, examples in splits.items()
    }
    root = PACKED_WITH_INTEGER_LABELS[layout](tmp_path / "from1", shifted)
    with pytest.raises(UserError, match=r"No clip has the label 0.*data.first_label"):
        load(root)
    assert len(load(root, first_label=0).spec["classes"]) == 3
    (root / "classes.txt").write_text("wave\njump\n")
    with pytest.raises(UserError, match=r"names 2 classes.*data.first_label=1"):
        load(root, first_label=0)
    found = load(root, first_label=1)
    assert found.spec["classes"] == ["wave", "jump"]
    assert found.splits["test"].class_labels().tolist() == [0, 1]
    with pytest.raises(UserError, match="has the label 0"):
        load(PACKED_WITH_INTEGER_LABELS[layout](tmp_path / "from0", splits), first_label=1)


@pytest.mark.parametrize("label", [0.5, -2, 10**9, "wave", [0, 1]])
@pytest.mark.parametrize("write", [sets.write_stgcn, sets.write_pyskl])
def test_a_label_that_is_no_class_is_refused(tmp_path, write, label):
    splits = random_set()
    splits["test"][0] = splits["test"][0]._replace(label=label)
    with pytest.raises(UserError, match="class's number"):
        load(write(tmp_path, splits))


@pytest.mark.parametrize(("count", "message"), [(3, "more clips than the 3"), (5, "4 clips and 5 labels")])
def test_stgcn_labels_of_another_length_are_refused(tmp_path, count, message):
    sets.write_stgcn(tmp_path, random_set())
    sets.write_pickle(tmp_path / "train_label.pkl", (["name"] * count, [0] * count))
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_the_benchmark_that_is_asked_for_is_the_one_that_is_read(tmp_path):
    sets.write_pyskl(tmp_path, random_set())
    cross_view = load(tmp_path, dataset="ntu", split="60_xview")
    assert cross_view.splits["train"].titles == ["test_clip0", "test_clip1"]
    assert "train from xview_train, test from xview_val" in cross_view.layout
    with pytest.raises(UserError, match=r"not the set of data.split=120_xsub"):
        load(tmp_path, dataset="ntu", split="120_xsub")


def test_arrays_of_another_benchmark_are_refused_by_their_folder_or_their_names(tmp_path):
    splits = random_set()
    # Performer 3 trains in the cross-view benchmark, with camera 2, but is tested in the cross-subject one.
    splits["train"][0] = splits["train"][0]._replace(name="S001C002P003R001A001.skeleton")
    root = sets.write_stgcn(tmp_path / "xview", splits)
    with pytest.raises(UserError, match="is named for xview"):
        load(root, dataset="ntu")
    assert load(root, dataset="ntu", split="60_xview").benchmark
    root = root.rename(tmp_path / "arrays")
    with pytest.raises(UserError, match=r"1 train clips are not in the train split of data.split=60_xsub"):
        load(root, dataset="ntu")
    with pytest.raises(UserError, match="only NTU-60's actions"):
        splits["train"][0] = splits["train"][0]._replace(name="S001C002P001R001A001")
        load(sets.write_stgcn(root, splits), dataset="ntu", split="120_xsub")
    assert not load(root).benchmark


def test_weights_of_other_classes_are_refused(tmp_path):
    sets.write_stgcn(tmp_path, random_set())
    (tmp_path / "classes.txt").write_text("wave\njump\n")
    classes = ["wave", "jump", "bow"]
    assert load(tmp_path, spec={"classes": classes}).spec["classes"] == classes
    with pytest.raises(UserError, match="The weights' classes are bow, jump"):
        load(tmp_path, spec={"classes": classes[::-1]})


def test_numbered_labels_are_refused_for_weights_whose_folders_were_in_another_order(tmp_path):
    splits = random_set(sizes=(12, 12))
    for examples in splits.values():
        examples[:] = [example._replace(label=row) for row, example in enumerate(examples)]
    folders = sets.write_folders(tmp_path / "folders", splits)
    packed = sets.write_stgcn(tmp_path / "packed", splits)
    classes = load(folders).spec["classes"]
    assert load(folders, spec={"classes": classes}).spec["classes"] == classes
    for misnumbered in (classes, [f"A{action:03d}" for action in range(1, 25, 2)]):
        with pytest.raises(UserError, match="Number the labels as the weights do"):
            load(packed, spec={"classes": misnumbered})
    for first in (0, 1):
        assert load(packed, spec={"classes": [f"{first + label:02d}" for label in range(12)]}).splits
    (packed / "classes.txt").write_text("\n".join(classes))
    assert load(packed, spec={"classes": classes}).spec["classes"] == classes


def test_several_official_splits_need_a_choice_and_the_rest_is_named(tmp_path):
    examples = sets.examples_of(random_set())
    names = [example.name for example in examples]
    lists = {"train1": names[:3], "test1": [*names[4:], "lost"], "train2": names[2:], "test2": names[:2]}
    content = {"split": lists, "annotations": [sets.annotation(example) for example in examples]}
    path = sets.write_pickle(tmp_path / "ucf101.pkl", content)
    with pytest.raises(UserError, match=r"both train1 and train2.*data.parts"):
        load(path)
    with pytest.raises(UserError, match="has no train3"):
        load(path, parts=("train3",))
    assert load(path, parts=("train1", "test1")).passed_over == {
        "clips outside the chosen splits": ["train_clip3"],
        "names in the splits that no clip has": ["lost"],
    }


@pytest.mark.parametrize("layout", ["stgcn", "pyskl"])
def test_corrupt_empty_and_unlabelled_clips_in_a_packed_file(tmp_path, layout):
    splits = random_set(sizes=(6, 2))
    splits["train"][2].joints[1, 0, 0, 0] = np.nan
    splits["train"][3].joints[:] = 0
    splits["train"][4] = splits["train"][4]._replace(label=-1)
    WRITERS[layout](tmp_path, splits)
    with pytest.raises(UserError, match="train_clip2 has coordinates that are not finite"):
        load(tmp_path)
    found = load(tmp_path, skip_corrupt=True)
    assert len(found.splits["train"]) == 3
    assert len(found.skipped) == 1
    assert found.passed_over == {
        "clips with nobody in them": ["train/train_clip3"],
        "clips without a class": ["train/train_clip4"],
    }


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_frames": 1}, "does not fit its total_frames"),
        ({"keypoint": np.ones((9, 25, 3))}, r"is \[9, 25, 3\]"),
        ({"keypoint": [[1]]}, "not an array of numbers"),
        ({"keypoint_score": np.ones((9, 25))}, r"not \[M, T, V\]"),
        ({"frame_inds": np.arange(9)}, "Kinetics-400"),
    ],
)
def test_a_malformed_annotation_is_refused(tmp_path, changes, message):
    entry = sets.annotation(random_set()["train"][0]) | changes
    with pytest.raises(UserError, match=message):
        skeleton_sets.read_pyskl(sets.write_pickle(tmp_path / "x.pkl", [entry]))


def test_a_pickle_that_repeats_one_clip_is_stopped_at_the_size_limit(tmp_path):
    entry = {"frame_dir": "x", "label": 0, "keypoint": np.zeros((1, 1000, 25, 3))}
    path = tmp_path / "x.pkl"
    path.write_bytes(pickle.dumps([entry] * 1000))
    with pytest.raises(UserError, match="decompression bomb"):
        skeleton_sets.read_pyskl(path)


def test_clips_in_another_unit_are_refused_unless_clips_are_rescaled(tmp_path):
    splits = random_set()
    splits["test"][1].joints[:] *= 1000
    sets.write_folders(tmp_path, splits)
    load(tmp_path, unit_variance=True)
    with pytest.raises(UserError, match=r"(?s)1 clips seem to be in another unit.*data.any_geometry"):
        load(tmp_path, unit_variance=False)
    found = load(tmp_path, unit_variance=False, any_geometry=True)
    # Weights that were trained on millimetres find the other five odd.
    with pytest.raises(UserError, match="5 clips seem to be in another unit"):
        load(tmp_path, unit_variance=False, spec=found.spec | {"pose_size": 1700.0})


def test_millimetres_and_z_up_are_reported_where_the_config_depends_on_them(tmp_path, warned):
    splits = random_set()
    for example in sets.examples_of(splits):
        example.joints[:] *= np.float32([100, 100, 400])
    sets.write_folders(tmp_path, splits)
    load(tmp_path, unit_variance=False)
    text = warned()
    assert "Set data.unit_variance=true" in text
    assert "augment.turn_degrees turns about y" in text
    load(tmp_path, augment={"turn_degrees": 0.0})
    assert not warned()
