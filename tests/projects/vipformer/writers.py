"""Writes clouds and meshes in each format, without the code under test."""

import struct

import h5py
import numpy as np
import trimesh

XYZ = ("x", "y", "z")


def rows_as_text(points, separator=" "):
    return "".join(separator.join(repr(float(value)) for value in row) + "\n" for row in points)


def pcd_bytes(points, encoding, names=XYZ):
    width = len(names)
    header = (
        f"# .PCD v0.7\nVERSION 0.7\nFIELDS {' '.join(names)}\nSIZE{' 4' * width}\nTYPE{' F' * width}\n"
        f"COUNT{' 1' * width}\nWIDTH {len(points)}\nHEIGHT 1\nPOINTS {len(points)}\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + rows_as_text(points).encode()
    if encoding == "binary":
        return header + points.astype("<f4").tobytes()
    # The fields follow one another. Runs of up to 32 literal bytes are valid LZF.
    plain = points.astype("<f4").T.tobytes()
    runs = [plain[start : start + 32] for start in range(0, len(plain), 32)]
    packed = b"".join(bytes([len(run) - 1]) + run for run in runs)
    return header + struct.pack("<II", len(packed), len(plain)) + packed


def ply_bytes(points, names=XYZ):
    properties = "".join(f"property float {name}\n" for name in names)
    header = f"ply\nformat binary_little_endian 1.0\nelement vertex {len(points)}\n{properties}end_header\n"
    return header.encode() + points.astype("<f4").tobytes()


CLOUD_FORMATS = {
    "spaces.xyz": lambda points: rows_as_text(points).encode(),
    "commas.txt": lambda points: rows_as_text(points, ",").encode(),
    "utf16.txt": lambda points: rows_as_text(points, "\t").replace("\n", "\r\n").encode("utf-16"),
    "german.txt": lambda points: rows_as_text(points, ";").replace(".", ",").encode(),
    "named.txt": lambda points: ("//Z,Y,X\n" + rows_as_text(points[:, ::-1], ",")).encode(),
    "counted.pts": lambda points: f"{len(points)}\n{rows_as_text(points)}".encode(),
    "ascii.pcd": lambda points: pcd_bytes(points, "ascii"),
    "binary.pcd": lambda points: pcd_bytes(points, "binary"),
    "packed.pcd": lambda points: pcd_bytes(points, "binary_compressed"),
    "binary.ply": ply_bytes,
    "points.off": lambda points: f"OFF\n{len(points)} 0 0\n{rows_as_text(points)}".encode(),
    "points.obj": lambda points: "".join(f"v {row}\n" for row in rows_as_text(points).splitlines()).encode(),
}

# A square pyramid. Its base is 1 of its area of 1 + √5.
PYRAMID_CORNERS = [(0, 0, 0), (1, 0, 0), (1, 0, 1), (0, 0, 1), (0.5, 1, 0.5)]
PYRAMID_TRIANGLES = [(0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4), (0, 1, 2), (0, 2, 3)]


def pyramid():
    return trimesh.Trimesh(PYRAMID_CORNERS, PYRAMID_TRIANGLES, process=False)


def exported(mesh, file_type):
    content = mesh.export(file_type=file_type)
    return content.encode() if isinstance(content, str) else content


def balls_and_discs(count, points, seed=0):
    """Clouds [count, points, 3] of radius about 1, and their labels: balls, 0, and discs, 1, in turn."""
    labels = np.arange(count) % 2
    clouds = np.random.default_rng(seed).normal(size=(count, points, 3))
    clouds /= np.linalg.norm(clouds, axis=2, keepdims=True)
    clouds[labels == 1, :, 1] *= 0.1
    return clouds.astype(np.float32), labels


def write_hdf5(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file[name] = array


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path
