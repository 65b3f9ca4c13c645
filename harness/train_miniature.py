"""train.py's command with the miniature as its checkpoint, which the stock loader does not recognize."""

from ..training.leftrefill.command import main
from .miniature import loading

if __name__ == "__main__":
    main(lambda _: (loading.load_model(), loading.load_clip(), loading.load_vae()))
