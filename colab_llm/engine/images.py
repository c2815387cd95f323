"""Encodes the images of waiting requests between steps.

The tower runs on a thread that is let go for a moment before each step, so that other streams go
on.
"""

import threading
import traceback
from collections import OrderedDict, deque
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, field, replace

import torch
from cachetools import LRUCache

from colab_llm.engine.messages import Job
from colab_llm.generation import PromptImage
from colab_llm.kernels.blocks import EncodedImage
from colab_llm.model.image_processing import open_picture
from colab_llm.model.vision import ImageFeatures, VisionTower

TURN_SECONDS = 0.1  # that the tower gets before each step
CACHE_BYTES = 512 * 2**20  # of RAM, for the embeddings of the latest images


@dataclass(eq=False)
class _Request:
    jobs: list[Job]  # its choices, which share their images
    features: list[ImageFeatures] = field(default_factory=list)  # of its first images
    failed: bool = False

    @property
    def next_image(self) -> PromptImage | None:
        if self.failed or not self.jobs:
            return None
        return next(iter(self.jobs[0].images[len(self.features) :]), None)


class ImageEncoder:
    def __init__(self, tower: VisionTower) -> None:
        self._tower, self._threads = tower, torch.get_num_threads()
        self._queues: OrderedDict[str, deque[_Request]] = OrderedDict()  # by key, the next first
        self._encoding: tuple[_Request, Future[ImageFeatures]] | None = None
        # By key as well, or a quick answer would show which image someone else had sent.
        self._cache = LRUCache[tuple[str, bytes], ImageFeatures](
            CACHE_BYTES, lambda features: min(features.embeddings.nbytes, CACHE_BYTES)
        )
        self._may_run = threading.Event()
        self.encoded = 0  # images that the tower has been given
        tower.before_each_matmul(self._await_turn)

    @property
    def busy(self) -> bool:
        return bool(self._queues or self._encoding)

    def submit(self, jobs: list[Job]) -> None:
        self._queues.setdefault(jobs[0].caller, deque()).append(_Request(jobs))

    def cancel(self, job: int) -> None:
        for queue in self._queues.values():
            for request in queue:
                request.jobs = [each for each in request.jobs if each.id != job]

    def advance(self) -> Iterator[tuple[list[Job], bool]]:
        """Give the tower a turn. Yields each request that is done, and whether it is sound."""
        yield from self._take_done()
        if not self._encoding and self._queues:
            caller = next(iter(self._queues))
            self._queues.move_to_end(caller)
            self._begin(self._queues[caller][0])
        if self._encoding:
            request, outcome = self._encoding
            self._may_run.set()
            wait([outcome], TURN_SECONDS)
            self._may_run.clear()
            if outcome.done():
                self._encoding = None
                self._record(request, outcome)
                yield from self._take_done()

    def _take_done(self) -> Iterator[tuple[list[Job], bool]]:
        for caller, queue in list(self._queues.items()):
            for request in list(queue):
                is_encoding = self._encoding and self._encoding[0] is request
                while not is_encoding and (image := request.next_image):
                    if not (known := self._cache.get((caller, image.image.digest))):
                        break
                    request.features.append(known)
                if not request.next_image:
                    queue.remove(request)
                    if request.jobs:
                        yield self._with_features(request), not request.failed
            if not queue:
                del self._queues[caller]

    def _with_features(self, request: _Request) -> list[Job]:
        encoded, shift, both_ways = [], 0, self._tower.both_ways
        for image, (embeddings, grid) in zip(
            request.jobs[0].images, request.features, strict=False
        ):
            if grid:  # the text after it goes on from its longer side
                shift += max(grid) - len(image.positions)
            digest, positions = image.image.digest, image.positions
            encoded.append(EncodedImage(digest, positions, embeddings, grid, shift, both_ways))
        return [replace(job, images=(), encoded=tuple(encoded)) for job in request.jobs]

    def _begin(self, request: _Request) -> None:
        image, outcome = request.next_image, Future[ImageFeatures]()
        assert image

        def encode() -> None:
            try:
                torch.set_num_threads(self._threads)  # each thread has its own count
                features = self._tower.encode(open_picture(image.image.data, image.size))
                if len(features.embeddings) != len(image.positions):
                    raise ValueError("the tower and the processor count an image differently")
                outcome.set_result(features)
            except Exception as error:  # out of memory too, which harms no other request
                if not isinstance(error, CancelledError):
                    traceback.print_exc()
                outcome.set_exception(RuntimeError())  # its own would keep the activations alive

        self._encoding, self.encoded = (request, outcome), self.encoded + 1
        threading.Thread(target=encode, name="vision tower", daemon=True).start()

    def _record(self, request: _Request, outcome: Future[ImageFeatures]) -> None:
        if outcome.exception():
            request.failed = True
        elif image := request.next_image:
            request.features.append(outcome.result())
            self._cache[request.jobs[0].caller, image.image.digest] = outcome.result()

    def _await_turn(self) -> None:
        """On the tower's thread. Work that is only queued on a GPU would hold up the next step."""
        if self._tower.device.type == "cuda":
            torch.cuda.synchronize(self._tower.device)
        self._may_run.wait()
        if self._encoding and not self._encoding[0].jobs:
            raise CancelledError
