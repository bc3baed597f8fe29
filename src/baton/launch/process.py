"""How each of Baton's processes runs and ends."""

import gc
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import uvloop

from baton.errors import SetupError
from baton.launch import output
from baton.launch.logs import print_error
from baton.system import raise_file_limit


def run_process(
    main: Coroutine[Any, Any, None], on_error: Callable[[str], None] = print_error
) -> NoReturn:
    """Exits without waiting for threads: one may be loading weights, or stuck in a step."""
    raise_file_limit()
    # Collections would take a sixth of the imports' time, so they are off until the server runs.
    gc.disable()
    status = 1
    try:
        uvloop.new_event_loop().run_until_complete(main)
        status = 0
    except SetupError as error:
        on_error(str(error))
    except MemoryError:
        on_error("Too little memory. Use a smaller --kv-cache-memory or a smaller model.")
    except KeyboardInterrupt:
        status = 130
    except Exception:
        logging.getLogger(__name__).exception("Internal error")
    finally:
        output.flush_and_exit(status)
