"""What co-training needs beside the robots: questions about pictures, and tables of subtasks."""

import json

import numpy as np
from array_record.python.array_record_module import ArrayRecordWriter
from PIL import Image


def write_co_training(root):
    (root / "questions").mkdir()
    writer = ArrayRecordWriter(str(root / "questions/all.array_record"), "group_size:1")
    for number in range(12):
        picture = root / f"questions/{number}.jpg"
        Image.fromarray(np.full((20 + number, 40 - number, 3), 20 * number + 9, np.uint8)).save(picture)
        writer.write(json.dumps({"image": str(picture), "prompt": "how bright?", "answer": str(number)}).encode())
    writer.close()
    (root / "subtasks").mkdir()
    rows = [f"{episode},{span}" for episode in range(6) for span in ("0,2,reach", "2,4,lift")]
    for name in ("droid", "bridge"):
        (root / f"subtasks/{name}.csv").write_text("\n".join(["episode,start,end,subtask", *rows]))
