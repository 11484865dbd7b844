"""Every specimen. Importing this loads neither torch nor triton."""

from moeverify_suites.specimens.entries import layer, layouts, modes, quantize, sound, stage1, stage2, wgrad
from moeverify_suites.specimens.specimen import Specimen

FAULTY: list[Specimen] = [
    specimen for entries in (wgrad, stage1, stage2, modes, layouts, quantize, layer) for specimen in entries.SPECIMENS
]
SOUND: list[Specimen] = sound.SPECIMENS
