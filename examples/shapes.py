"""Draw pictures of one shape each, with questions about them: python examples/shapes.py out/shapes"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple")
CORNERS = {"circle": 60, "square": 4, "triangle": 3}
PLACES = {"top left": (1, 1), "top right": (3, 1), "bottom left": (1, 3), "bottom right": (3, 3)}


def draw(path: Path, seed: int, size: tuple[int, int] = (512, 384)) -> tuple[str, str, str]:
    """Returns the colour, the shape and the place."""
    choose = random.Random(seed)
    colour, shape, place = (choose.choice([*options]) for options in (COLOURS, CORNERS, PLACES))
    x, y = (
        length * (quarter + choose.uniform(-0.2, 0.2)) / 4 for length, quarter in zip(size, PLACES[place], strict=True)
    )
    picture = Image.new("RGB", size, (*(choose.randint(215, 255) for _ in range(3)),))
    circle = x, y, min(size) * choose.uniform(0.13, 0.19)
    ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], choose.uniform(-10, 10), colour)
    picture.save(path)
    return colour, shape, place


def main(folder: Path) -> None:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for name, seeds in (("train", range(192)), ("test", range(1000, 1040))):
        with open(folder / f"{name}.jsonl", "w", encoding="utf-8") as file:
            for seed in seeds:
                colour, shape, place = draw(folder / (picture := f"pictures/{seed}.png"), seed)
                question = {"role": "user", "content": "<image>Name the colour, the shape and its place."}
                answer = {"role": "assistant", "content": f"{colour} {shape}, {place}"}
                print(json.dumps({"messages": [question, answer], "images": [picture]}), file=file)
    print(f"Wrote train.jsonl and test.jsonl in {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
