import random

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from m3p.demo.scenes import PLACES, SIDE, distinct_scenes, draw
from m3p.ingest import shapes
from m3p.ingest.decoding import open_photo
from m3p.ingest.detr import Detr
from m3p.ingest.grid import Grid
from m3p.ingest.limits import MOST_VIEWS
from m3p.utils.errors import UserError

DETR = "facebook/detr-resnet-50"


@pytest.fixture(autouse=True)
def _fp32(monkeypatch):
    monkeypatch.setattr("m3p.utils.hardware.has_bf16", lambda device: False)


def test_the_shapes_detector_finds_what_was_drawn():
    rng, colours = random.Random(0), {0: "red", 1: "yellow", 2: "green", 4: "blue", 5: "purple"}
    for scene in distinct_scenes(100, rng):
        (regions,) = shapes.Shapes().detect([draw(scene, rng)])
        found = set()
        for box, number in zip(regions.boxes, regions.classes, strict=True):
            centre, (hue, shape) = SIDE * (box[:2] + box[2:]) / 2, divmod(number - 1, 4)
            place = next(name for name, point in PLACES.items() if np.abs(centre - point).max() < 4)
            found.add((colours[hue], shapes.SHAPES[shape], place))
        assert found == set(scene)


def save_backbone(folder, model):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return Grid(str(folder), image_size=32, grid=2)


FOUR_BY_FOUR = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "image_size": 32,
    "patch_size": 8,
}


def detect_noise(folder, model):
    """The grid's regions of a photo of noise, and the pixels that transformers makes of it."""
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8))
    (regions,) = save_backbone(folder, model).detect([photo])
    return regions, transformers.AutoImageProcessor.from_pretrained(folder)(photo, return_tensors="pt").pixel_values


@torch.no_grad()
def test_the_grid_averages_the_patches_inside_each_box(tmp_path):
    # A classifier's checkpoint has no pooler, and the random one that transformers adds must not be used.
    source = transformers.ViTForImageClassification(transformers.ViTConfig(**FOUR_BY_FOUR)).eval()
    regions, pixels = detect_noise(tmp_path, source)
    patches = source.vit(pixels).last_hidden_state[0, 1:].view(4, 4, 8)
    assert regions.boxes[:3].tolist() == [[0, 0, 1, 1], [0, 0, 0.5, 0.5], [0.5, 0, 1, 0.5]]
    for feature, (x1, y1, x2, y2) in zip(regions.features, (4 * regions.boxes).astype(int), strict=True):
        np.testing.assert_allclose(feature, patches[y1:y2, x1:x2].mean((0, 1)), atol=1e-5)


@torch.no_grad()
def test_a_backbone_that_pools_by_attention_pools_each_cell_so(tmp_path):
    source = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**FOUR_BY_FOUR)).eval()
    regions, pixels = detect_noise(tmp_path, source)
    patches, head = source(pixels).last_hidden_state.view(4, 4, 8), getattr(source, "vision_model", source).head
    for feature, (x1, y1, x2, y2) in zip(regions.features, (4 * regions.boxes).astype(int), strict=True):
        np.testing.assert_allclose(feature, head(patches[y1:y2, x1:x2].reshape(1, -1, 8))[0], atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("views", range(2, MOST_VIEWS + 1))
def test_views_are_averaged_into_the_whole_photo_and_leave_the_cells(tmp_path, views):
    source = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**FOUR_BY_FOUR)).eval()
    whole = np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype=np.uint8)
    photos = [Image.fromarray(whole), Image.new("RGB", (1, 1))]
    plain, averaged = (
        each.detect(photos)[0] for each in (save_backbone(tmp_path, source), Grid(str(tmp_path), 32, 2, views))
    )
    centre, processor = whole[4:36, 6:54], transformers.AutoImageProcessor.from_pretrained(tmp_path)
    shown = [Image.fromarray(each) for each in (whole, centre[:, ::-1], whole[:, ::-1], centre)][:views]
    pixels = processor([each.resize((32, 32), Image.Resampling.BICUBIC) for each in shown], return_tensors="pt")
    np.testing.assert_allclose(averaged.features[0], source(**pixels).pooler_output.mean(0), atol=1e-5)
    np.testing.assert_array_equal(averaged.features[1:], plain.features[1:])


def test_the_grid_takes_a_convolutional_backbone_but_not_a_text_model(tmp_path):
    resnet = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1]))
    info = save_backbone(tmp_path / "resnet", resnet).info
    assert (info.feature_dim, info.num_classes) == (12, 0)
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=1))
    with pytest.raises(UserError, match="no patch grid"):
        save_backbone(tmp_path / "bert", bert)


@pytest.mark.real
@torch.no_grad()
def test_detr_finds_what_transformers_own_pipeline_does(real_data):
    wide, tall = (open_photo(real_data / "coco/val2017" / f"{number:012d}.jpg") for number in (555705, 6818))
    detector = Detr(DETR, image_size=640, max_regions=10)
    (alone,), (_, together) = detector.detect([wide]), detector.detect([tall, wide])
    np.testing.assert_allclose(together.features, alone.features, atol=1e-3)

    processor = transformers.AutoImageProcessor.from_pretrained(DETR)
    output = transformers.AutoModelForObjectDetection.from_pretrained(DETR)(
        **processor(wide, do_resize=False, return_tensors="pt")
    )
    (expected,) = processor.post_process_object_detection(output, threshold=0.95)
    labels = detector.network.config.id2label
    assert (
        [labels[number] for number in alone.classes[:2]]
        == [labels[n] for n in expected["labels"].tolist()]
        == ["cat"] * 2
    )
    np.testing.assert_allclose(
        sorted(alone.boxes[:2].tolist()), sorted(expected["boxes"].clamp(0, 1).tolist()), atol=0.03
    )
