"""Writing a split as one FFCV `.beton` file.

FFCV's own writer hangs if a worker fails, for example on a full disk, and it recompresses every JPEG. So this module
writes the file format directly, using FFCV's NumPy dtypes. JPEGs are stored unchanged, and PNGs as raw pixels.
"""

from pathlib import Path

import numpy as np
import xxhash

from longtail.common.errors import require_extra
from longtail.common.files import atomic_writer
from longtail.common.terminal import progress
from longtail.data_prep.dataset.manifest import JPEG, RAW
from longtail.data_prep.dataset.shard_set import ImageStore


def require_ffcv() -> None:
    require_extra("ffcv", "ffcv", "It builds against g++, pkg-config, libopencv-dev and libturbojpeg0-dev.")


def write_beton(images: ImageStore, path: Path) -> np.ndarray:
    """Write `images` in order to a `.beton` file with the fields `image` and `label`. Return that file's index."""
    from ffcv import types
    from ffcv.fields import IntField, RGBImageField
    from ffcv.fields.rgb_image import IMAGE_MODES
    from ffcv.writer import MIN_PAGE_SIZE

    index = images.index.copy()
    is_jpeg = index["encoding"] == JPEG
    index["shard"] = 0
    index["encoding"] = np.where(is_jpeg, JPEG, RAW)
    index["length"] = np.where(is_jpeg, index["length"], 3 * index["height"].astype(np.int64) * index["width"])
    page = max(MIN_PAGE_SIZE, 1 << int(index["length"].max()).bit_length())

    fields = {"image": RGBImageField(), "label": IntField()}
    type_ids = {handler: number for number, handler in types.TYPE_ID_HANDLER.items()}
    descriptors = np.zeros(len(fields), types.FieldDescType)
    for descriptor, (name, field) in zip(descriptors, fields.items(), strict=True):
        descriptor["type_id"] = type_ids[type(field)]
        descriptor["name"][: len(name)] = list(name.encode())
    samples = np.zeros(len(index), types.get_metadata_type(list(fields.values())))

    def next_page(offset: int) -> int:
        return offset + -offset % page

    with atomic_writer(path) as file, progress(f"Writing {path.name}", len(index)) as advance:
        offset = next_page(types.HeaderType.itemsize + descriptors.nbytes + samples.nbytes)
        for row in range(len(index)):
            data = images.read(row) if is_jpeg[row] else images.pixels(row).tobytes()
            if offset % page + len(data) > page:  # FFCV reads whole pages, so no image may cross a page boundary.
                offset = next_page(offset)
            file.seek(offset)
            file.write(data)
            index["offset"][row], index["checksum"][row] = offset, xxhash.xxh3_64_intdigest(data)
            offset += len(data)
            advance(1)

        allocations = np.zeros(len(index), types.ALLOC_TABLE_TYPE)
        allocations["sample_id"], allocations["ptr"], allocations["size"] = (
            range(len(index)),
            index["offset"],
            index["length"],
        )
        file.seek(next_page(offset))
        file.write(allocations.tobytes())

        image, label = (samples[name] for name in samples.dtype.names or ())
        image["mode"] = np.where(is_jpeg, IMAGE_MODES["jpg"], IMAGE_MODES["raw"])
        image["height"], image["width"], image["data_ptr"] = index["height"], index["width"], index["offset"]
        label[:] = index["label"]
        header = np.zeros(1, types.HeaderType)
        header["version"], header["num_fields"], header["page_size"] = types.CURRENT_VERSION, len(fields), page
        header["num_samples"], header["alloc_table_ptr"] = len(index), next_page(offset)
        file.seek(0)
        file.write(header.tobytes() + descriptors.tobytes() + samples.tobytes())
    return index
