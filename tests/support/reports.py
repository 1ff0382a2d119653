"""Reading a run's report, and what a browser shows of it."""

import base64

import cv2
import numpy as np

from kairkit.run.report.document import page_data


def report(project, task="run"):
    return page_data(project.run(task) / "report.html")


def pixels(image):
    return cv2.imdecode(np.frombuffer(base64.b64decode(image["source"].split(",")[1]), np.uint8), -1)


def pictures_of(gallery, view):
    """By title, as OpenCV reads them."""
    return {title: pixels(gallery["images"][key]) for title, key in view["pictures"]}


def first_sample(gallery, step, label="G"):
    return pictures_of(gallery, gallery["samples"][0]["views"][str(step)][label])


def steps_of(gallery):
    return [entry["step"] for entry in gallery["steps"]]


def on_screen(element, flags=cv2.IMREAD_GRAYSCALE):
    return cv2.imdecode(np.frombuffer(element.screenshot_as_png, np.uint8), flags)
