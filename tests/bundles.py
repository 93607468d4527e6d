"""Bundles taken apart and put together again, without the product's own reader."""

import hashlib
import io
import json
import zipfile

import polars as pl


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite(path, files=None, edit=lambda _: None, rehash=True):
    """`files` replace members, and None removes one. `edit` changes the manifest in place."""
    found = {
        name: data for name, data in (members(path) | (files or {})).items() if data is not None
    }
    manifest = json.loads(found.pop("manifest.json"))
    if rehash:
        manifest["sha256"] = {
            name: hashlib.sha256(data).hexdigest() for name, data in found.items()
        }
    edit(manifest)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in (found | {"manifest.json": json.dumps(manifest)}).items():
            archive.writestr(name, data)


def rewrite_table(path, member, edit):
    edit(pl.read_parquet(members(path)[member])).write_parquet(buffer := io.BytesIO())
    rewrite(path, {member: buffer.getvalue()})
