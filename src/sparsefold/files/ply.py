"""Write triangle meshes as binary PLY."""

from pathlib import Path

import numpy as np

from sparsefold.common.validation import Array

HEADER = """ply
format binary_little_endian 1.0
element vertex {}
property float x
property float y
property float z
property uchar red
property uchar green
property uchar blue
element face {}
property list uchar int vertex_indices
end_header
"""


def write_ply(path: Path, vertices: Array, colors: Array, faces: Array) -> None:
    """Write `vertices` (V, 3), their 8-bit `colors` (V, 3), and the triangles `faces` (F, 3)."""
    vertex_records = np.rec.fromarrays(
        [vertices, colors], [("position", "<f4", 3), ("color", "u1", 3)]
    )
    face_records = np.rec.fromarrays(
        [np.full(len(faces), 3), faces], [("count", "u1"), ("indices", "<i4", 3)]
    )
    with path.open("wb") as file:
        file.writelines(
            [
                HEADER.format(len(vertex_records), len(face_records)).encode(),
                vertex_records.data,
                face_records.data,
            ]
        )
