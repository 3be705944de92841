import cv2
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from calib_jax import data

GREY = np.add.outer(np.arange(16) * 12, np.arange(16) * 3).astype(np.uint8)
RGB = np.stack([GREY, GREY.T, 255 - GREY], axis=-1)


@pytest.fixture
def folder(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
    Image.fromarray(RGB).save(tmp_path / "dog" / "plain.PNG")
    return tmp_path


def rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(path, exif=exif, quality=100, subsampling=0)


SAVED = {
    "grey.png": (lambda path: Image.fromarray(GREY).save(path), np.dstack([GREY] * 3)),
    "sixteen.png": (lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path), np.dstack([GREY] * 3)),
    "opaque.png": (lambda path: Image.fromarray(RGB).convert("RGBA").save(path), RGB),
    "clear.png": (lambda path: Image.fromarray(np.dstack([RGB, 0 * GREY])).save(path), 0 * RGB + 255),
    "cmyk.jpg": (lambda path: Image.fromarray(RGB).convert("CMYK").save(path, quality=100), RGB),
    "rotated.jpg": (rotated, RGB),
    "wide.png": (lambda path: Image.fromarray(np.pad(RGB, ((0, 0), (5, 5), (0, 0)))).save(path), RGB),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_kind_of_image_becomes_upright_rgb(folder, name):
    save, expected = SAVED[name]
    save(folder / "cat" / name)
    (folder / ".ipynb_checkpoints").mkdir()
    for stray in (".DS_Store", "cat/.DS_Store", "cat/._grey.png", "dog/Thumbs.db", "README.txt"):
        (folder / stray).write_bytes(b"\0")
    dataset = data.load_folder(folder, size=16)
    assert dataset.class_names == ("cat", "dog") and dataset.labels.tolist() == [0, 1]
    assert_allclose(dataset.images[:].astype(int), [expected, RGB], atol=3)


def test_broken_and_odd_sized_images_are_named(folder):
    Image.fromarray(RGB).save(folder / "cat" / "fine.png")
    (folder / "dog" / "cut.png").write_bytes((folder / "cat" / "fine.png").read_bytes()[:60])
    with pytest.raises(ValueError, match=r"cut\.png"):
        data.load_folder(folder).in_memory()
    Image.fromarray(RGB[:8]).save(folder / "dog" / "cut.png")
    with pytest.raises(ValueError, match=r"cut\.png.*Pass size"):
        data.load_folder(folder).in_memory()


def test_streaming_reads_only_a_little_ahead(folder):
    for i in range(20):
        Image.fromarray(RGB + i).save(folder / "cat" / f"{i:02}.png")
    dataset, decoded = data.load_folder(folder), []
    read = dataset.images.read
    dataset.images.read = lambda path: decoded.append(path) or read(path)
    images, labels = next(batches := dataset.batches(3))
    batches.close()  # which waits for the reads under way
    assert len(decoded) == 9
    assert_array_equal(images, [RGB + i for i in range(3)])
    assert labels.tolist() == [0, 0, 0]


def test_npz_and_released_corrupted_sets(tmp_path):
    images, labels = np.arange(10, dtype=np.uint8)[:, None, None] + GREY, np.arange(10) % 2
    np.savez(tmp_path / "set.npz", images=images, labels=labels[:, None], group=np.arange(10) // 2)
    dataset = data.load_npz(tmp_path / "set.npz")
    assert dataset.images.shape == (10, 16, 16, 1) and dataset.class_names == ("0", "1") and dataset.groups[9] == 4
    np.save(tmp_path / "fog.npy", images[..., None])
    np.save(tmp_path / "labels.npy", labels)
    assert_array_equal(data.load_corrupted(tmp_path, "fog", 3).images[..., 0], images[4:6])
    np.savez(tmp_path / "other.npz", x=images)
    with pytest.raises(ValueError, match="'image' and 'label'"):
        data.load_npz(tmp_path / "other.npz")


@pytest.mark.parametrize("seed", range(3))
def test_subsets_are_balanced_and_splits_keep_groups_together(seed):
    rng = np.random.default_rng(seed)
    groups = rng.integers(120, size=400)
    dataset = data.ImageSet(
        np.zeros((400, 1, 1, 1), np.uint8), (groups % 4).clip(0, 2), "abc", groups, ids=np.arange(400)
    )
    assert np.bincount(data.balanced_subset(dataset, 90, seed=seed).labels).tolist() == [30, 30, 30]
    parts = data.split(dataset, (0.6, 0.2, 0.2), seed=seed)
    assert sorted(np.concatenate([part.ids for part in parts])) == list(range(400))
    assert sum(len(set(part.groups)) for part in parts) == len(set(groups))
    assert_allclose(
        [np.bincount(part.labels) for part in parts], np.outer([0.6, 0.2, 0.2], np.bincount(dataset.labels)), atol=10
    )
    assert_array_equal(parts[1].ids, data.split(dataset, (3, 1, 1), seed=seed)[1].ids)
    with pytest.raises(ValueError, match="Ask for fewer"):
        data.balanced_subset(dataset, 399)


def test_labels_follow_the_given_classes(tmp_path):
    for side, names in {"train": ["bcc", "mel", "nv"], "test": ["bcc", "nv"]}.items():
        for name in names:
            (tmp_path / side / name).mkdir(parents=True)
            Image.fromarray(RGB).save(tmp_path / side / name / f"{name}.png")
    names = data.load_folder(tmp_path / "train").class_names
    assert data.load_folder(tmp_path / "test", classes=names).labels.tolist() == [0, 2]
    assert data.load_folder(tmp_path / "test").labels.tolist() == [0, 2]
    with pytest.raises(ValueError, match="'nv', which classes= does not list"):
        data.load_folder(tmp_path / "test", classes=["bcc", "mel"])
    (tmp_path / "test" / "a.csv").write_text("image,label\nbcc,bcc\nnv,nv\n")
    assert data.load_table(tmp_path / "test" / "a.csv", classes=names).labels.tolist() == [0, 2]
    (tmp_path / "train.csv").write_text("image,label\nx,nv\ny,mel\nz,bcc\n")
    (tmp_path / "test.csv").write_text("image,label,patient\nbcc,bcc,NULL\nnv,nv,NULL\n")
    listed = data.load_table(tmp_path / "test.csv", tmp_path / "test", group_column="patient")
    assert listed.labels.tolist() == [0, 2] and len(set(listed.groups)) == 2
    (tmp_path / "test" / "nv").rename(tmp_path / "test" / "df")
    with pytest.raises(ValueError, match=r"'df', which the training set .* classes=\['bcc', 'mel', 'nv', 'df'\]"):
        data.load_folder(tmp_path / "test")


@pytest.mark.parametrize("numbers", [range(12), [0, 1, 11]])
def test_numbered_folders_are_never_renumbered_unasked(tmp_path, numbers):
    for number in numbers:
        (tmp_path / str(number)).mkdir()
        Image.fromarray(RGB).save(tmp_path / str(number) / "a.png")
    with pytest.raises(ValueError, match=r"classes=range\(0, 12\)"):
        data.load_folder(tmp_path)
    assert data.load_folder(tmp_path, classes=range(12)).labels.tolist() == list(numbers)


@pytest.mark.parametrize("name", ["grey.png", "grey.tif", "colour.png", "colour.tif"])
def test_twelve_bits_stored_in_sixteen_stop_with_advice_that_works(folder, name):
    values = np.round((GREY if "grey" in name else RGB) * (4095 / 255)).astype(np.uint16)
    cv2.imwrite(folder / "cat" / name, values)
    with pytest.raises(ValueError, match="bits=12" if "grey" in name else "multiply by 16"):
        data.load_folder(folder)
    assert data.load_folder(folder, bits=16).images[0].max() <= 16
    if "grey" in name:
        assert_array_equal(data.load_folder(folder, bits=12).images[0][..., 0], GREY)
        np.savez(folder / "a.npz", image=[values] * 2, label=[0, 1])
        with pytest.raises(ValueError, match="bits=12"):
            data.load_npz(folder / "a.npz")
        assert_array_equal(data.load_npz(folder / "a.npz", bits=12).images[0, ..., 0], GREY)


def test_an_image_beyond_the_limit_is_refused(folder):
    Image.new("1", (9000, 9000)).save(folder / "cat" / "a.png")
    with pytest.raises(ValueError, match=r"a\.png.*80,000,000 pixels"):
        data.load_folder(folder, size=16)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (65535 - GREY.astype(np.uint16) * 257, {"photometric": "miniswhite"}),
        (255 - GREY, {"photometric": "miniswhite"}),
        (GREY.astype(np.int16) * 128, {}),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), {"byteorder": ">"}),
        (GREY / np.float32(255), {}),
    ],
    ids=["white is 0", "white is 0 in 8 bits", "signed", "big-endian", "float"],
)
def test_conventions_of_tiff(folder, values, options):
    tifffile.imwrite(folder / "cat" / "a.tif", values, **options)
    assert_allclose(data.load_folder(folder).images[0][..., 0].astype(int), GREY, atol=1)


@pytest.mark.parametrize("name", ["a.tif", "a.gif", "a.png"])
def test_further_pages_are_never_dropped(folder, name):
    Image.fromarray(RGB).save(folder / "cat" / name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    with pytest.raises(ValueError, match="several pages"):
        data.load_folder(folder)


def test_a_thumbnail_is_no_page(folder):
    with tifffile.TiffWriter(folder / "cat" / "a.tif") as file:
        file.write(RGB)
        file.write(RGB[::4, ::4], subfiletype=1)
    assert_array_equal(data.load_folder(folder).images[0], RGB)
