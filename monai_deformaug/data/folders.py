"""Finds the images and labels in a user's folder."""

from __future__ import annotations

import json
import random
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import compress
from pathlib import Path
from typing import Any

from monai_deformaug.data import formats
from monai_deformaug.data.images import PICTURE_SUFFIXES

DataDict = dict[str, Any]

MODEL_LABELLED = "_model_labelled"
_SUFFIX = re.compile(f"({'|'.join(map(re.escape, formats.SUFFIXES))})$", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_(00\d\d)")


def stem_of(path: str | Path) -> str:
    return _SUFFIX.sub("", Path(path).name)


def image_files(folder: Path) -> list[Path]:
    """The images directly in a folder, without hidden ones such as the ``._*`` files of macOS archives.

    Pictures beside volumes are screenshots, and do not count.
    """
    paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    found = [path for path in paths if (formats.is_dicom_series(path) if path.is_dir() else _SUFFIX.search(path.name))]
    return [path for path in found if path.suffix.lower() not in PICTURE_SUFFIXES] or found


def case_name(case: DataDict) -> str:
    image = case["image"]
    if "name" in case:
        if Path(case["name"]).name != case["name"]:
            raise ValueError(f"dataset.json calls a case {case['name']!r}, which cannot name a file. Rename it.")
        return case["name"]
    return stem_of(image[0]).removesuffix("_0000") if isinstance(image, list) else stem_of(image)


def file_named(folder: Path, stem: str, endings: Sequence[str]) -> str:
    """The image file for a case, in the folder itself or, as MONAI saves them, in one of the case's name."""
    for place in filter(Path.is_dir, (folder / stem, folder)):
        named = _by_name(place)
        for name in (_comparable(stem + ending) for ending in endings):
            if name in named:
                return named[name]
    raise FileNotFoundError(f"'{folder}' has no file named {stem}. Give a folder with one for every image.")


def paired_cases(images: Path, labels: Path | None = None) -> list[DataDict]:
    """The images of one folder, each with the label of the same name in the other, if there is one."""
    label_files = _by_name(labels) if labels else {}
    named = _by_name(images)
    grouped = _channel_groups(named)
    # scan_0000, scan_0001 and so on may also number cases, or the visits of a patient, each with its own label.
    channels = grouped and not named.keys() & label_files.keys() and (len(grouped) > 1 or grouped.keys() & label_files)
    found: dict[str, Any] = grouped if channels else named
    return [
        {"image": files} | ({"label": label_files[name]} if name in label_files else {})
        for name, files in found.items()
    ]


def listed_cases(folder: Path) -> dict[str, list[DataDict]]:
    """The cases of each section of a Decathlon or nnU-Net folder. Any other folder's images are all for training."""
    if not folder.is_dir():
        raise FileNotFoundError(f"'{folder}' is not a folder. Give a folder of images, or one in the Decathlon layout.")
    content, images, locate = dataset_description(folder), _entry(folder, "imagesTr"), _Locator(folder)
    try:
        if "channel_names" not in content and _entry(folder, "dataset.json"):
            sections = {"training": content["training"]} | {name: content.get(name) for name in ("validation", "test")}
            return {name: locate.all(cases or []) for name, cases in sections.items()}
        # nnU-Net 2 describes its channels there, and lists its cases only if they lie elsewhere.
        if "dataset" in content:
            cases = content["dataset"].items()
            located = locate.all([{"image": case["images"], "label": case.get("label")} for _, case in cases])
            return {"training": [case | {"name": name} for case, (name, _) in zip(located, cases)]}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _datalist_error(folder, error) from error
    return {"training": paired_cases(images, _entry(folder, "labelsTr")) if images else paired_cases(folder)}


def dataset_description(folder: Path) -> dict[str, Any]:
    """What its ``dataset.json`` says, if it has one."""
    path = _entry(folder, "dataset.json")
    try:
        return {**json.loads(path.read_bytes())} if path else {}
    except UnicodeDecodeError as error:
        raise ValueError(f"'{path}' is in a regional text encoding. Save it as UTF-8.") from error
    except (ValueError, TypeError) as error:
        raise _datalist_error(folder, error) from error


def _datalist_error(folder: Path, error: Exception) -> ValueError:
    return ValueError(
        f"'{_entry(folder, 'dataset.json')}' is not a Decathlon datalist ({error!r}). It must be JSON with a "
        '"training" list whose entries have an "image". Mend it, or give the folder of images itself.'
    )


def labelled_and_not(folder: Path, labels: Path | None) -> tuple[list[DataDict], list[DataDict]]:
    """The training cases of a folder whose label is there, and the images of the others."""
    cases = paired_cases(folder, labels) if labels else listed_cases(folder)["training"]
    has_label = ["label" in case and Path(case["label"]).exists() for case in cases]
    return list(compress(cases, has_label)), [
        {"image": case["image"]} for case, has in zip(cases, has_label) if not has
    ]


def decathlon_split(folder: str | Path, seed: int = 0) -> dict[str, list[DataDict]]:
    """The ``training``, ``validation`` and ``test`` cases of a Decathlon-layout folder, as MONAI data dicts.

    Where ``dataset.json`` lists no labelled validation or test cases, a fifth of the labelled training cases is
    moved to each, chosen by ``seed``. Without that file, ``imagesTr`` and ``labelsTr`` are paired by name.
    """
    folder = Path(folder)
    if not (folder.is_dir() and (_entry(folder, "dataset.json") or _entry(folder, "imagesTr"))):
        raise FileNotFoundError(f"'{folder}' has neither dataset.json nor imagesTr. Give a Decathlon-layout folder.")
    listed = listed_cases(folder)
    spare = [case for case in listed["training"] if "label" in case and MODEL_LABELLED not in stem_of(case["label"])]
    random.Random(seed).shuffle(spare)
    share, held_out = max(1, len(spare) // 5), {}
    for name in ("test", "validation"):
        held_out[name] = [case for case in listed.get(name, []) if "label" in case]
        if not held_out[name]:
            held_out[name], spare = spare[:share], spare[share:]
    scored = {str(case["image"]) for cases in held_out.values() for case in cases}
    return {"training": [case for case in listed["training"] if str(case["image"]) not in scored], **held_out}


class _Locator:
    """Finds what a datalist names, which may have been typed on a system that ignores case or uses backslashes."""

    def __init__(self, root: Path) -> None:
        self.root, self._named = root, cache(_by_name)
        self._grouped = cache(lambda folder: _channel_groups(self._named(folder)))

    def all(self, cases: list[Any]) -> list[DataDict]:
        entries = ({"image": case} if isinstance(case, str) else case for case in cases)
        located = (
            {key: self._one(case[key]) for key in ("image", "label") if key == "image" or case.get(key)}
            for case in entries
        )
        return [case for case in located if not Path(str(case["image"])).name.startswith("._")]

    def _one(self, name: str | list[str]) -> Any:
        if isinstance(name, list):
            return [self._one(part) for part in name]
        path = self.root / name.replace("\\", "/")
        folder = path.parent if path.parent.is_dir() else _entry(self.root, path.parent.name)
        if path.exists() or folder is None:
            return str(path)
        wanted = _comparable(stem_of(path))
        return self._named(folder).get(wanted) or self._grouped(folder).get(wanted) or str(path)


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _entry(folder: Path, name: str) -> Path | None:
    if (folder / name).exists():
        return folder / name
    return next((path for path in folder.iterdir() if _comparable(path.name) == _comparable(name)), None)


def _by_name(folder: Path) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in image_files(folder):
        other = named.setdefault(_comparable(stem_of(path)), str(path))
        if other != str(path):
            raise ValueError(f"'{other}' and '{path}' name the same case. Remove or rename one.")
    return named


def _channel_groups(named: dict[str, str]) -> dict[str, list[str]]:
    """The files of each case if all are named as nnU-Net names channels, from ``_0000`` up; otherwise nothing."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for name, path in named.items():
        match = _CHANNEL.fullmatch(name)
        if match is None:
            return {}
        groups[match[1]][int(match[2])] = path
    complete = [sorted(group) == list(range(len(group))) for group in groups.values()]
    if 2 * sum(complete) <= len(complete):
        return {}
    return {name: [group[number] for number in sorted(group)] for name, group in groups.items()}
