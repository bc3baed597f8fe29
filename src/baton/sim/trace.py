"""One short line for each event and effect."""

from baton.core.protocol.events import (
    Deliver,
    ExpectReads,
    Launch,
    LinkUp,
    Log,
    OpenStream,
    ReadKV,
    Received,
    Send,
    StepDone,
    StreamEnded,
    Tick,
)
from baton.core.protocol.messages import Fetch, Finished, Heartbeat, Output, Share, Submit
from baton.core.protocol.step import Blocks, Slice, Token


def describe(item: object) -> str | None:
    """None for ticks and heartbeats, which would bury the rest."""
    match item:
        case Tick() | ExpectReads() | Received(message=Heartbeat()) | Send(message=Heartbeat()):
            return None
        case Received():
            return f"from {item.link}: {describe(item.message)}"
        case Send():
            return f"to {item.link}: {describe(item.message)}"
        case LinkUp():
            return f"link up: {item.link}"
        case Share():
            return f"facts: {'; '.join(f'{e.stamp.count} {e.fact}' for e in item.entries)}"
        case Log():
            return f"log: {item.text}"
        case OpenStream(stream, g):
            size = f"{len(g.prompt)} tokens in, {g.max_tokens} out"
            return f"open stream {stream} for {g.labels.response_id}: {size}, priority {g.priority}"
        case Submit(generation=g):
            return f"submit {item.id} for {g.labels.response_id}, peers {list(item.peers)}"
        case Fetch():
            span = f"{item.start}..{len(item.tokens)}"
            return f"fetch {item.id} for {item.labels.response_id}, tokens {span}"
        case Output(id, tokens) | Deliver(id, tokens):
            return f"tokens for {id}: {_ids(tokens)}"
        case Finished(id, outcome, tokens) | StreamEnded(id, outcome, tokens):
            return f"end of {id}: {outcome.reason} {_ids(tokens)} {outcome.message}".rstrip()
        case Launch(step):
            return f"launch step {step.id}: {'; '.join(map(_describe_slice, step.slices))}"
        case StepDone():
            return f"step done: {[_ids(result.tokens) for result in item.results]}"
        case ReadKV(id, link, offer, _, blocks):
            return f"copy {id}: read {offer.start}..{offer.end} from {link} into {_blocks(blocks)}"
    return repr(item)


def _describe_slice(s: Slice) -> str:
    drafts = f" and {s.num_drafts} drafts" if s.num_drafts else ""
    snapshots = "".join(f", snapshot {at.position} in {list(at.blocks)}" for at in s.snapshots)
    return f"seat {s.seat} {s.start}..{s.end}{drafts} in {_blocks(s.blocks)}{snapshots}"


def _blocks(blocks: Blocks) -> str:
    state = f", state in {list(blocks.state)}" if blocks.state else ""
    return " ".join(str(list(table)) for table in blocks.tables) + state


def _ids(tokens: tuple[Token, ...]) -> list[int]:
    return [token.id for token in tokens]
