import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from calib_jax import data


def with_images(folder, ids):
    (folder / "images").mkdir(exist_ok=True)
    for name in ids:
        Image.new("RGB", (6, 4)).save(folder / "images" / f"{name}.jpg")


def published(shared, folder, name, id_column):
    table = pd.read_csv(shutil.copyfile(shared / "layouts" / name, folder / name))
    with_images(folder, table[id_column])
    return folder / name, table


def test_own_table_as_excel_saves_it(tmp_path):
    with_images(tmp_path, ["007", "b"])
    (tmp_path / "t.csv").write_text(
        "My study;;\r\n\r\nImage;Label;Patient\r\n007;10;p1\r\nimages\\b.JPG;9;\r\n", "utf-8-sig"
    )
    dataset = data.load_table(tmp_path / "t.csv", group_column="patient")
    assert dataset.class_names == ("9", "10") and dataset.labels.tolist() == [1, 0] and len(set(dataset.groups)) == 2
    (tmp_path / "images" / "007.jpg").unlink()
    with pytest.raises(FileNotFoundError, match="'007'"):
        data.load_table(tmp_path / "t.csv")


def test_ham10000_by_site_and_biopsy(shared):
    path = shared / "ham10000" / "HAM10000_metadata.csv"
    rows = pd.read_csv(path).query("dataset == 'vidir_modern' and dx_type == 'histo'")
    dataset = data.load_skin_lesions(path, size=8, sites=["vidir_modern"], biopsy_verified=True)
    assert dataset.class_names == ("nevus", "melanoma") and dataset.labels.tolist() == (rows.dx == "mel").tolist()
    assert dataset.groups.tolist() == rows.lesion_id.tolist()
    assert len(data.load_skin_lesions(path).at_sites("rosendahl")) == 1145
    with pytest.raises(ValueError, match=r"'vienna'.*vienna_dias"):
        data.load_skin_lesions(path, sites=["vienna"])


@pytest.mark.parametrize("source", ["kaggle", "dataverse"])
def test_ham10000_layouts(shared, tmp_path, source):
    path, table = published(shared, tmp_path, f"HAM10000_metadata_{source}.csv", "image_id")
    dataset = data.load_skin_lesions(path, melanoma_vs_nevus=False)
    assert len(dataset) == len(table) and (dataset.sites is None) == (source == "kaggle")


def test_isic_2019(shared, tmp_path):
    path, table = published(shared, tmp_path, "ISIC_2019_Training_GroundTruth.csv", "image")
    with pytest.raises(FileNotFoundError, match="Metadata"):
        data.load_skin_lesions(path)
    metadata = shutil.copyfile(
        shared / "layouts" / "ISIC_2019_Training_Metadata.csv", tmp_path / "ISIC_2019_Training_Metadata.csv"
    )
    assert data.load_skin_lesions(path).labels.tolist() == table.query("MEL + NV == 1").MEL.tolist()
    mixed = pd.read_csv(shutil.copyfile(shared / "layouts" / "ISIC_2019_Training_Metadata_mixed_rows.csv", metadata))
    table.assign(image=mixed.image).to_csv(path, index=False)
    barcelona = mixed[mixed.lesion_id.str.startswith("BCN", na=False)].head(len(table))
    with_images(tmp_path, barcelona.image)
    assert data.load_skin_lesions(path, sites=["BCN20000"]).groups.tolist() == barcelona.lesion_id.tolist()


def test_isic_2020(shared, tmp_path):
    path, table = published(shared, tmp_path, "ISIC_2020_Training_GroundTruth.csv", "image_name")
    nevi = table.query("diagnosis == 'nevus'")
    assert data.load_skin_lesions(path, ids=table.image_name).groups.tolist() == nevi.patient_id.tolist()
    (tmp_path / "ISIC_2020_Training_Duplicates.csv").write_text(f"image_name_1,image_name_2\nx,{table.image_name[0]}\n")
    assert data.load_skin_lesions(path, melanoma_vs_nevus=False).ids.tolist() == table.image_name[1:].tolist()
    for selection in ({"sites": ["sydney"]}, {"biopsy_verified": True}):
        with pytest.raises(ValueError, match="ids"):
            data.load_skin_lesions(path, **selection)


def test_retinopathy(shared, tmp_path):
    path, table = published(shared, tmp_path, "kaggle_dr_trainLabels.csv", "image")
    dataset = data.load_retinopathy(path)
    assert dataset.labels.tolist() == (table.level >= 2).tolist()
    assert np.unique(dataset.groups).size == len(table) // 2
