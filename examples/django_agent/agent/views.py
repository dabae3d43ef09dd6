import json
import uuid
from contextlib import suppress

from django import forms
from django.http import Http404, StreamingHttpResponse
from django.shortcuts import redirect, render

import durable
from durable.integrations.django import app
from durable.models import OPEN

from agent.tasks import APOLOGY, Conversation, answer, conversations

# A stream ends after this long, to free its thread if the reader has left. A browser reconnects.
STREAM_TIMEOUT = "30s"


class QuestionForm(forms.Form):
    question = forms.CharField(max_length=2000, widget=forms.TextInput({"autofocus": True}))
    key = forms.UUIDField(initial=uuid.uuid4, widget=forms.HiddenInput)


def begin(request):
    return redirect("chat", uuid.uuid4())  # an entity needs no creating


def chat(request, chat_id):
    form = QuestionForm(request.POST or None)
    if form.is_valid():
        question = form.cleaned_data["question"]
        key = uuid.uuid5(form.cleaned_data["key"], question)  # a double click asks only once
        app.invoke(answer, question, entity_id=chat_id, dedupe_key=str(key))
        return redirect("chat", chat_id)

    # In this order, a turn that completes meanwhile is read twice, and never missed.
    turns = app.list_executions(entity_id=chat_id, status=OPEN)
    said = (app.get_state(conversations, chat_id) or Conversation()).turns
    finished = {turn["id"] for turn in said}
    turns = [turn for turn in reversed(turns) if str(turn.id) not in finished]
    context = {"chat_id": chat_id, "said": said, "open_turns": turns, "form": form}
    return render(request, "chat.html", context)


def tokens(request, chat_id, turn_id):
    try:
        if app.get_execution(turn_id).entity_id != str(chat_id):
            raise Http404
        items = app.stream(turn_id, request.headers.get("Last-Event-ID"), STREAM_TIMEOUT)
    except (durable.ExecutionNotFound, durable.InvalidValue):
        raise Http404 from None
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return StreamingHttpResponse(events(turn_id, items), headers=headers)


def events(turn_id, items):
    yield "retry: 500\n\n"
    with suppress(durable.WaitTimeout):
        for item in items:
            data = {"token": item.value, "step": item.step, "restarted": item.restarted_steps}
            yield f"id: {item.cursor}\ndata: {json.dumps(data)}\n\n"
        yield f"event: end\ndata: {json.dumps(last_word(turn_id))}\n\n"


def last_word(turn_id):
    """None if the agent answered. Otherwise it comes from `wrap_up`, the turn's only child."""
    call = (app.list_executions(parent=turn_id) or [turn_id])[0]
    with suppress(durable.ExecutionFailed, durable.ExecutionCancelled):
        return app.wait_for_result(call, timeout=STREAM_TIMEOUT)
    return APOLOGY
