"""Checks that an image's embeddings are independent of its batch and of its buffer offset."""

import itertools
import math

import numpy as np
from PIL import Image

from jaxrl.distributed.mesh import list_local_replicas
from jaxrl.episode import ImageInput
from jaxrl.models.inputs import place_images
from jaxrl.models.vision_inputs import count_padded_patches
from jaxrl.policy import Policy


def create_random_images(
    policy: Policy, prompt_length: int, rng: np.random.Generator
) -> tuple[ImageInput, ...]:
    """Returns one 1:2 image, or none if it would fill the prompt or the model has no vision."""
    if not ((vision := policy.spec.config.vision) and policy.image_preprocessor):
        return ()
    height = max(1, math.isqrt(prompt_length // 3)) * vision.patch_shape[-1] * vision.merge_size
    pixels = rng.integers(256, size=(height, 2 * height, 3), dtype=np.uint8)
    image = policy.image_preprocessor.inspect_image(Image.fromarray(pixels))
    return (image,) if image.token_count < prompt_length else ()


def find_embedding_mismatch(policy: Policy, max_prompt_tokens: int) -> str | None:
    """Describes the first layout that changes an image's embeddings, if there is one.

    Images are encoded alone and in pairs, at every compiled batch size, and read back from the
    start of the embedding buffer and from indices that wrap around its end.
    """
    if not (vision := policy.spec.config.vision):
        return None
    rng, runner = np.random.default_rng(0), policy.vision_runner
    patch_buckets, buffer_size = runner.shapes.patch_buckets, runner.shapes.buffer_size
    lengths = (max_prompt_tokens // 8, max_prompt_tokens // 3, max_prompt_tokens)
    images = [image for length in lengths for image in create_random_images(policy, length, rng)]
    batches = [*itertools.permutations(images, 1), *itertools.permutations(images, 2)]
    expected: dict[ImageInput, bytes] = {}
    mismatches = []  # Every host runs every layout, because the programs contain collectives.
    for patch_count, batch, offset in itertools.product(patch_buckets, batches, (0, -1)):
        token_count = sum(image.token_count for image in batch)
        if count_padded_patches(vision, batch) > patch_count or token_count > buffer_size:
            continue
        placements = place_images(batch, (index % buffer_size for index in itertools.count(offset)))
        replicas = [placements] * len(list_local_replicas(policy.spec.mesh))
        patches = runner.pack_batch(policy.image_preprocessor, replicas, patch_count)
        buffer = runner.encode_images(policy.model, [patches])
        assert buffer is not None
        for image, indices in placements:
            actual = np.asarray(buffer.addressable_data(0)[:, indices]).tobytes()
            if actual != expected.setdefault(image, actual):
                mismatches.append(
                    f"the embeddings of a {image.token_count}-token image differ at buffer index "
                    f"{indices[0]}, in a batch of {patch_count} patches"
                )
    return next(iter(mismatches), None)
