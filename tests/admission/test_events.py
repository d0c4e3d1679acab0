from tests.admission.builders import flavor
from trainshed.api import kinds
from trainshed.api.objects import timestamp
from trainshed.controllers import events


async def start(lab):
    await lab.start(flavor())
    return lab.get("gpu", kinds.RESOURCE_FLAVOR)


async def test_repeats_are_one_event_with_a_count_even_across_a_restart(lab):
    subject, began = await start(lab), lab.clock()
    for _ in range(2):
        lab.recorder.record(subject, "Odd", "Something is odd", warning=True)
    await lab.wait(60)

    await lab.start()
    lab.recorder.record(subject, "Odd", "Something is odd", warning=True)
    await lab.wait()

    [event] = lab.events("gpu")
    assert (event["type"], event["count"]) == ("Warning", 3)
    assert (event["firstTimestamp"], event["lastTimestamp"]) == (timestamp(began), timestamp(began + 60))
    assert event["involvedObject"]["uid"] == subject["metadata"]["uid"]


async def test_an_event_goes_after_an_hour(lab):
    subject = await start(lab)
    lab.recorder.record(subject, "Old", "First")
    await lab.wait(1800)
    lab.recorder.record(subject, "New", "Second")
    await lab.wait()

    await lab.start()
    await lab.wait(1800)

    assert [event["reason"] for event in lab.events("gpu")] == ["New"]


async def test_events_go_with_their_object_whether_written_yet_or_not(lab):
    subject = await start(lab)
    lab.recorder.record(subject, "Written", "First")
    await lab.settle()
    lab.recorder.record(subject, "Unwritten", "Second")
    assert len(lab.events("gpu")) == 1

    await lab.delete(kinds.RESOURCE_FLAVOR, "gpu")
    await lab.wait()

    assert lab.events("gpu") == []


async def test_a_flood_keeps_the_newest_and_says_so(lab, monkeypatch, caplog):
    monkeypatch.setattr(events, "BACKLOG", 20)
    monkeypatch.setattr(events, "KEPT", 10)
    subject = await start(lab)

    for n in range(100):
        lab.recorder.record(subject, "Flood", str(n))
    await lab.wait()

    assert sorted(int(event["message"]) for event in lab.events("gpu")) == list(range(90, 100))
    assert "80 events" in caplog.text
