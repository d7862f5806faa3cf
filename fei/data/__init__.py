"""Datasets: samples in memory or on disk, batched in a reproducible order."""

from fei.data.arrays import ArrayDataset
from fei.data.batch import Batch
from fei.data.bucketing import buckets
from fei.data.combinators import concatenate, prefetch, zip
from fei.data.dataset import SOURCES, Dataset
from fei.data.inference_inputs import for_prediction
from fei.data.io.idx import read_idx
from fei.data.sources.chats import chats
from fei.data.sources.cifar import cifar10
from fei.data.sources.digits import digits
from fei.data.sources.image_folder import image_folder
from fei.data.sources.libsvm import libsvm
from fei.data.sources.mnist import fashion_mnist, mnist
from fei.data.sources.numpy import npy, npz
from fei.data.sources.recordio import RecordFile, recordio, unpack_record
from fei.data.sources.text import text
from fei.data.sources.texts import texts
from fei.data.tables import csv, data_frame
from fei.data.transforms import (
    TRANSFORMS,
    Transform,
    color_jitter,
    normalize,
    random_crop,
    random_flip,
    random_resized_crop,
)

__all__ = [
    "SOURCES",
    "TRANSFORMS",
    "ArrayDataset",
    "Batch",
    "Dataset",
    "RecordFile",
    "Transform",
    "buckets",
    "chats",
    "cifar10",
    "color_jitter",
    "concatenate",
    "csv",
    "data_frame",
    "digits",
    "fashion_mnist",
    "for_prediction",
    "image_folder",
    "libsvm",
    "mnist",
    "normalize",
    "npy",
    "npz",
    "prefetch",
    "random_crop",
    "random_flip",
    "random_resized_crop",
    "read_idx",
    "recordio",
    "text",
    "texts",
    "unpack_record",
    "zip",
]
