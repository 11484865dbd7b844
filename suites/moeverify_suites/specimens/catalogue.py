"""Every specimen. Importing this loads neither torch nor triton."""

from moeverify_suites.specimens.entries import sound, stage1, stage2, wgrad
from moeverify_suites.specimens.specimen import Specimen

FAULTY: list[Specimen] = [*wgrad.SPECIMENS, *stage1.SPECIMENS, *stage2.SPECIMENS]
SOUND: list[Specimen] = sound.SPECIMENS
