"""Miniatures of public data sets, laid out as their owners describe them. No picture or row is theirs."""

import json
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np
from helpers import noise, save


class Expected(NamedTuple):
    splits: dict | None  # None if the data has no labels that nin could use
    options: tuple = ()
    data: str = ""  # below the root
    groups: int = 0
    unasked: bool = True  # whether it is read so without the options too, or else refused


LAYOUTS = {}


def layout(function):
    LAYOUTS[function.__name__] = function
    return function


def pictures(root, names):
    for name in names:
        save(root / name, noise(zlib.crc32(name.encode()), (16, 16)))


def masks(root, names):
    for i, name in enumerate(names):
        mask = np.zeros((16, 16), np.uint8)
        mask[i % 8 : i % 8 + 5, 3:9] = 255 * (i % 3 > 0)
        save(root / name, mask)


def table(path, *parts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row}\n" for part in parts for row in ([part] if isinstance(part, str) else part)))


def counts(**splits):
    return {split: dict(Counter(map(str, labels))) for split, labels in splits.items()}


@layout
def visa(root):
    rows = [("normal", f"candle/Data/Images/Normal/{i:04}.JPG", "") for i in range(12)]
    rows += [
        ("anomaly", f"candle/Data/Images/Anomaly/{i:03}.JPG", f"candle/Data/Masks/Anomaly/{i:03}.png") for i in range(6)
    ]
    pictures(root, [row[1] for row in rows])
    masks(root, [row[2] for row in rows if row[2]])
    lines = [f"candle,{'test' if i % 3 == 0 else 'train'},{','.join(row)}" for i, row in enumerate(rows)]
    table(root / "split_csv/2cls_highshot.csv", "object,split,label,image,mask", lines)
    return Expected({"train": {"Anomaly": 4, "Normal": 8}, "test": {"Anomaly": 2, "Normal": 4}})


@layout
def kolektor(root):
    """Only the masks say which parts are faulty."""
    pictures(root, [f"kos{item:02}/Part{i}.jpg" for item in range(1, 7) for i in range(4)])
    masks(root, [f"kos{item:02}/Part{i}_label.bmp" for item in range(1, 7) for i in range(4)])
    return Expected(None, unasked=False)


@layout
def chest_xray_14(root):
    names = [f"{i // 2:08}_{i % 2:03}.png" for i in range(24)]
    findings = ["No Finding", "Mass", "Mass|Effusion", "Effusion"] * 6
    pictures(root, [f"images_{1 + i // 8:03}/images/{name}" for i, name in enumerate(names)])
    heading = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,View Position,OriginalImage[Width,Height],"
    rows = (
        f"{n},{findings[i]},{i % 2},{i // 2},{40 + i // 2},{['PA', 'AP'][i % 2]},2500,2048,"
        for i, n in enumerate(names)
    )
    table(root / "Data_Entry_2017.csv", heading, rows)
    table(
        root / "BBox_List_2017.csv",
        "Image Index,Finding Label,Bbox [x,y,w,h]",
        f"{names[2]},Mass,1.5,2.5,3,4",
        f"{names[2]},Effusion,5.5,2,3,4",
        f"{names[1]},Mass,1.5,2.5,3,4",
    )
    table(root / "train_val_list.txt", names[:16])
    table(root / "test_list.txt", names[16:])
    expected = counts(train=["PA", "AP"] * 8, test=["PA", "AP"] * 4)
    return Expected(expected, ("--labels", "View Position"), groups=12, unasked=False)


@layout
def deep_weeds(root):
    names = [f"20170714-1104{i:02}-{i % 2}.jpg" for i in range(30)]
    pictures(root, [f"images/{name}" for name in names])
    table(
        root / "labels/labels.csv",
        "Filename,Label,Species",
        (f"{n},{i % 2},{['Lantana', 'Negative'][i % 2]}" for i, n in enumerate(names)),
    )
    for fold in range(3):
        for shift, split in enumerate(("train", "val", "test")):
            rows = (f"{name},{i % 2}" for i, name in enumerate(names) if (i + fold) % 3 == shift)
            table(root / f"labels/{split}_subset{fold}.csv", "Filename,Label", rows)
    five = [0, 1] * 5
    return Expected(counts(train=five, val=five, test=five), ("--exclude", "*subset[12].csv"), unasked=False)


@layout
def pad_ufes(root):
    names = [f"PAT_{i // 4}_{i // 2}_{i}.png" for i in range(24)]
    pictures(root, [f"imgs_part_{1 + i // 8}/imgs_part_{1 + i // 8}/{name}" for i, name in enumerate(names)])
    kinds = [["NEV", "BCC", "ACK"][i // 2 % 3] for i in range(24)]
    rows = (
        f"PAT_{i // 4},{i // 2},{i % 5 == 0},{i % 3 == 0},{50 + i // 4},{['NECK', 'FACE'][i % 2]},"
        f"{kinds[i]},{i % 4 == 0},{name},True"
        for i, name in enumerate(names)
    )
    table(root / "metadata.csv", "patient_id,lesion_id,smoke,drink,age,region,diagnostic,itch,img_id,biopsed", rows)
    return Expected(counts(train=kinds), ("--labels", "diagnostic"), groups=6, unasked=False)


@layout
def breakhis(root):
    names = [
        f"BreaKHis_v1/histology_slides/breast/{kind}/SOB/{tumour}/SOB_{code}_14-{slide}/{power}X/SOB_{code}-14-{slide}-{power}-{i:03}.png"
        for kind, tumour, code in (("benign", "adenosis", "B_A"), ("malignant", "ductal_carcinoma", "M_DC"))
        for slide in (22549, 29960, 11031)
        for power in (40, 100)
        for i in (1, 2)
    ]
    pictures(root, names)
    rows = (
        f"{fold},40,{'test' if i // 4 % 3 == fold else 'train'},{name}"
        for fold in (1, 2)
        for i, name in enumerate(names)
    )
    table(root / "Folds.csv", "fold,mag,grp,filename", rows)
    options = ("--exclude", "Folds.csv", "--group-pattern", r"/(SOB_[^/]+)/")
    return Expected({"train": {"benign": 12, "malignant": 12}}, options, groups=6, unasked=False)


@layout
def aircraft(root):
    ids = [f"{1025794 + 37 * i:07}" for i in range(24)]
    pictures(root, [f"data/images/{name}.jpg" for name in ids])
    levels = {
        "variant": ["707-320", "A300B4", "Cessna 172", "707-100"],
        "family": ["Boeing 707", "A300", "Cessna 172", "Boeing 707"],
    }
    for split, part in (("train", range(8)), ("val", range(8, 16)), ("trainval", range(16)), ("test", range(16, 24))):
        table(root / f"data/images_{split}.txt", (ids[i] for i in part))
        for level, labels in levels.items():
            table(root / f"data/images_{level}_{split}.txt", (f"{ids[i]} {labels[i % 4]}" for i in part))
    table(root / "data/images_box.txt", (f"{name} {i} {i % 3} 900 {600 + i % 2}" for i, name in enumerate(ids)))
    table(root / "data/variants.txt", levels["variant"])
    eight = levels["variant"] * 2
    return Expected(counts(train=eight, val=eight, test=eight), ("--exclude", "*family*"), unasked=False)


@layout
def places(root):
    scenes = ["a/abbey", "a/airfield", "b/bakery/shop", "b/beach"]
    training = [f"{scene}/{i:08}.jpg" for scene in scenes for i in range(1, 5)]
    pictures(root, [f"data_256/{name}" for name in training])
    pictures(root, [f"val_256/Places365_val_{i:08}.jpg" for i in range(8)])
    table(root / "places365_train_standard.txt", (f"/{name} {i // 4}" for i, name in enumerate(training)))
    table(root / "places365_val.txt", (f"Places365_val_{i:08}.jpg {i % 4}" for i in range(8)))
    table(root / "categories_places365.txt", (f"/{scene} {i}" for i, scene in enumerate(scenes)))
    return Expected(counts(train=[0, 1, 2, 3] * 4, val=[0, 1, 2, 3] * 2))


@layout
def celeba(root):
    names = [f"{i:06}.jpg" for i in range(1, 25)]
    pictures(root, [f"img_align_celeba/{name}" for name in names])
    signs = [" 1", "-1"]
    rows = (f"{name} {signs[i % 2]} {signs[i % 3 > 0]} {signs[i % 4 > 1]}" for i, name in enumerate(names))
    table(root / "list_attr_celeba.txt", "24", "Smiling Eyeglasses Young ", rows)
    table(root / "list_eval_partition.txt", (f"{name} {max(0, i // 4 - 3)}" for i, name in enumerate(names)))
    table(root / "identity_CelebA.txt", (f"{name} {2880 + i // 2}" for i, name in enumerate(names)))
    two = [1, -1]
    return Expected(counts(train=two * 8, val=two * 2, test=two * 2), ("--labels", "Smiling"), groups=12, unasked=False)


@layout
def retinopathy(root):
    """The two eyes of a patient share a number."""
    names = [f"{patient}_{eye}" for patient in range(10, 22) for eye in ("left", "right")]
    pictures(root, [*(f"train/{name}.jpeg" for name in names), "test/1_left.jpeg", "test/1_right.jpeg"])
    table(root / "trainLabels.csv", "image,level", (f"{name},{i // 2 % 3}" for i, name in enumerate(names)))
    table(root / "sampleSubmission.csv", "image,level", "1_left,0", "1_right,0")
    return Expected(counts(train=[0, 1, 2] * 8), groups=12)


@layout
def pets(root):
    breeds = ["Bengal", "pug", "great_dane"]
    names = [f"{breeds[i % 3]}_{i}" for i in range(24)]
    pictures(root, [f"images/{name}.jpg" for name in names])
    masks(root, [f"annotations/trimaps/{name}.png" for name in names])
    rows = [f"{name} {i % 3 + 1} {min(i % 3, 1) + 1} {max(i % 3, 1)}" for i, name in enumerate(names)]
    table(root / "annotations/list.txt", "#Image CLASS-ID SPECIES BREED ID", "#ID: 1:37 Class ids", rows)
    table(root / "annotations/trainval.txt", rows[:18])
    table(root / "annotations/test.txt", rows[18:])
    return Expected(counts(train=breeds * 6, test=breeds * 2), ("--label-pattern", r"images/(.+)_\d+"), unasked=False)


@layout
def dogs_and_cats(root):
    pictures(root, [name for i in range(6) for name in (f"train/cat.{i}.jpg", f"train/dog.{i}.jpg", f"test1/{i}.jpg")])
    table(root / "sampleSubmission.csv", "id,label", (f"{i},0" for i in range(6)))
    return Expected(counts(train=["cat", "dog"] * 6), ("--label-pattern", r"(cat|dog)\."), unasked=False)


@layout
def ham10000(root):
    kinds = ["nv", "mel", "bkl"] * 8
    pictures(root, [f"HAM10000_images_part_{1 + i // 12}/ISIC_{i:07}.jpg" for i in range(24)])
    rows = (
        f"HAM_{i % 12},ISIC_{i:07},{kind},{['histo', 'consensus'][i % 2]},{5 * i}.0,male,back,vidir_modern"
        for i, kind in enumerate(kinds)
    )
    table(root / "HAM10000_metadata.csv", "lesion_id,image_id,dx,dx_type,age,sex,localization,dataset", rows)
    table(root / "hmnist_8_8_L.csv", "pixel0000,pixel0001,label", "172,182,2", "98,149,2")
    return Expected(counts(train=kinds), ("--labels", "dx", "--groups", "lesion_id"), groups=12, unasked=False)


@layout
def drivers(root):
    pictures(root, [*(f"imgs/train/c{i % 3}/img_{i}.jpg" for i in range(24)), "imgs/test/img_90.jpg"])
    table(
        root / "driver_imgs_list.csv", "subject,classname,img", (f"p{i // 3},c{i % 3},img_{i}.jpg" for i in range(24))
    )
    table(root / "sample_submission.csv", "img,c0,c1,c2", "img_90.jpg,0.1,0.1,0.1")
    return Expected(counts(train=["c0", "c1", "c2"] * 8), groups=8)


@layout
def food(root):
    names = [f"{['apple_pie', 'miso_soup'][i % 2]}/{1000 + i}" for i in range(22)]
    pictures(root, [f"food-101/images/{name}.jpg" for name in names])
    table(root / "food-101/meta/train.txt", names[:16])
    table(root / "food-101/meta/test.txt", names[16:])
    table(root / "food-101/meta/classes.txt", "apple_pie", "miso_soup")
    return Expected(counts(train=["apple_pie", "miso_soup"] * 8, test=["apple_pie", "miso_soup"] * 3))


@layout
def isic_2019(root):
    kinds = ["MEL", "NV", "BCC", "UNK"]
    pictures(root, [f"ISIC_2019_Training_Input/ISIC_{i:07}.jpg" for i in range(24)])
    rows = (f"ISIC_{i:07}," + ",".join(str(float(k == i % 3)) for k in range(4)) for i in range(24))
    table(root / "ISIC_2019_Training_GroundTruth.csv", ",".join(["image", *kinds]), rows)
    rows = (f"ISIC_{i:07},{30 + i % 5},{['head', 'torso'][i % 2]},{f'L{i % 6}' * (i < 12)},male" for i in range(24))
    table(root / "ISIC_2019_Training_Metadata.csv", "image,age_approx,anatom_site_general,lesion_id,sex", rows)
    return Expected(counts(train=kinds[:3] * 8), groups=6)


@layout
def numbered_in_both_splits(root):
    """CIFAR-10 on Kaggle."""
    pictures(root, [f"{split}/{i}.png" for split in ("train", "test") for i in range(1, 13)])
    table(root / "trainLabels.csv", "id,label", (f"{i},{['frog', 'truck'][i % 2]}" for i in range(1, 13)))
    return Expected(counts(train=["frog", "truck"] * 6))


@layout
def caffe(root):
    pictures(root, [f"images/my photo {i}.jpg" for i in range(16)])
    table(root / "train.txt", (f"images/my photo {i}.jpg {i % 2}" for i in range(12)))
    table(root / "val.txt", (f"/home/someone/data/images/my photo {i}.jpg {i % 2}" for i in range(12, 16)))
    return Expected(counts(train=[0, 1] * 6, val=[0, 1] * 2))


@layout
def image_folder(root):
    """Hugging Face's."""
    for split, count in (("train", 12), ("test", 4)):
        pictures(root, [f"{split}/{i}.png" for i in range(count)])
        records = (
            {"file_name": f"{i}.png", "text": f"Plant {i}", "label": ["leaf", "stem"][i % 2]} for i in range(count)
        )
        table(root / split / "metadata.jsonl", map(json.dumps, records))
    return Expected(counts(train=["leaf", "stem"] * 6, test=["leaf", "stem"] * 2))


@layout
def tiny_imagenet(root):
    for name in ("n01", "n02"):
        pictures(root, [f"train/{name}/images/{name}_{i}.JPEG" for i in range(6)])
        table(root / f"train/{name}/{name}_boxes.txt", (f"{name}_{i}.JPEG\t0\t{i % 2}\t63\t{i}" for i in range(6)))
    pictures(root, [f"{split}/images/{split}_{i}.JPEG" for split in ("val", "test") for i in range(4)])
    table(root / "val/val_annotations.txt", (f"val_{i}.JPEG\tn0{i % 2 + 1}\t0\t{i % 2}\t9\t9" for i in range(4)))
    table(root / "words.txt", "n01\tgoldfish", "n02\tsalamander")
    return Expected(counts(train=["n01", "n02"] * 6, val=["n01", "n02"] * 2))


@layout
def amazon(root):
    cells = ["clear primary", "haze primary", "clear water", "haze water"] * 4
    pictures(root, [f"train-jpg/train_{i}.jpg" for i in range(16)])
    table(root / "train_v2.csv", "image_name,tags", (f"train_{i},{cell}" for i, cell in enumerate(cells)))
    return Expected(counts(train=cells), ("--single-label",), "train_v2.csv", unasked=False)


@layout
def birds(root):
    """CUB-200: one list numbers the images, and the others go by those numbers."""
    species = ["001.Albatross", "002.Auklet"]
    names = [f"{species[i // 8]}/Bird_{i:04}.jpg" for i in range(16)]
    pictures(root, [f"images/{name}" for name in names])
    table(root / "images.txt", (f"{i} {name}" for i, name in enumerate(names, 1)))
    table(root / "image_class_labels.txt", (f"{i + 1} {i // 8 + 1}" for i in range(16)))
    table(root / "train_test_split.txt", (f"{i + 1} {int(i % 4 > 0)}" for i in range(16)))
    table(root / "bounding_boxes.txt", (f"{i + 1} 60.0 {i}.0 325.0 {i % 3}.0" for i in range(16)))
    table(root / "classes.txt", (f"{i} {name}" for i, name in enumerate(species, 1)))
    return Expected(counts(train=species * 6, test=species * 2))


@layout
def ultrasound(root):
    """BUSI."""
    names = [f"{kind}/{kind} ({i})" for kind in ("benign", "normal") for i in range(6)]
    pictures(root, [f"{name}.png" for name in names])
    masks(root, [*(f"{name}_mask.png" for name in names), f"{names[0]}_mask_1.png"])
    return Expected(counts(train=["benign", "normal"] * 6))


@layout
def magnetic_tiles(root):
    names = [f"{kind}/Imgs/exp1_num_{i}" for kind in ("MT_Crack", "MT_Free") for i in range(6)]
    pictures(root, [f"{name}.jpg" for name in names])
    masks(root, [f"{name}.png" for name in names])
    return Expected(counts(train=["MT_Crack", "MT_Free"] * 6))


@layout
def radiography(root):
    for kind in ("COVID", "Normal"):
        pictures(root, [f"{kind}/images/{kind}-{i}.png" for i in range(6)])
        masks(root, [f"{kind}/masks/{kind}-{i}.png" for i in range(6)])
    return Expected(counts(train=["COVID", "Normal"] * 6))


@layout
def face_masks(root):
    pictures(root, [f"{kind}/{i}.jpg" for kind in ("mask", "no_mask") for i in range(6)])
    return Expected(counts(train=["mask", "no_mask"] * 6))


@layout
def pneumonia(root):
    pictures(root, [f"train/PNEUMONIA/person{i // 2}_virus_{i}.jpeg" for i in range(8)])
    pictures(root, [f"train/NORMAL/IM-{i:04}-0001.jpeg" for i in range(8)])
    return Expected(counts(train=["NORMAL", "PNEUMONIA"] * 8), groups=4)


@layout
def histology(root):
    """IDC: a folder for each patient, with the classes inside."""
    pictures(root, [f"{8863 + p}/{c}/{8863 + p}_x{i}_class{c}.png" for p in range(4) for c in (0, 1) for i in range(2)])
    options = ("--label-pattern", "^[^/]+/([^/]+)/", "--group-pattern", "^([^/]+)/")
    return Expected(counts(train=[0, 1] * 8), options, groups=4, unasked=False)


@layout
def traffic_signs(root):
    """GTSRB on Kaggle."""
    training = [f"Train/{i % 3}/{i % 3:05}_{i:05}_00000.png" for i in range(12)]
    testing = [f"Test/{i:05}.png" for i in range(6)]
    pictures(root, [*training, *testing, *(f"Meta/{i}.png" for i in range(3))])
    for name, paths in (("Train", training), ("Test", testing)):
        rows = (f"{27 + i},26,5,{5 + i % 2},{i % 3},{path}" for i, path in enumerate(paths))
        table(root / f"{name}.csv", "Width,Height,Roi.X1,Roi.Y1,ClassId,Path", rows)
    return Expected(counts(train=[0, 1, 2] * 4, test=[0, 1, 2] * 2))


@layout
def roboflow(root):
    for split, count in (("train", 12), ("valid", 4)):
        pictures(root, [f"{split}/p{i}_jpg.rf.{split}.jpg" for i in range(count)])
        rows = (f"p{i}_jpg.rf.{split}.jpg, {i % 2}, {1 - i % 2}" for i in range(count))
        table(root / split / "_classes.csv", "filename, rock, paper", rows)
    return Expected(counts(train=["rock", "paper"] * 6, val=["rock", "paper"] * 2))


@layout
def textures(root):
    """DTD: ten ways to split."""
    names = [f"{['banded', 'dotted'][i % 2]}/t_{i:04}.jpg" for i in range(18)]
    pictures(root, [f"images/{name}" for name in names])
    for way in (1, 2):
        for shift, split in enumerate(("train", "val", "test")):
            table(root / f"labels/{split}{way}.txt", (name for i, name in enumerate(names) if (i + way) % 3 == shift))
    three = ["banded", "dotted"] * 3
    return Expected(counts(train=three, val=three, test=three), ("--exclude", "*2.txt"), unasked=False)


@layout
def aptos(root):
    ids = [f"{zlib.crc32(bytes([i])):08x}" for i in range(16)]
    pictures(root, [f"{'train' if i < 12 else 'test'}_images/{name}.png" for i, name in enumerate(ids)])
    table(root / "train.csv", "id_code,diagnosis", (f"{name},{i % 3}" for i, name in enumerate(ids[:12])))
    table(root / "test.csv", "id_code", ids[12:])
    return Expected(counts(train=[0, 1, 2] * 4))
