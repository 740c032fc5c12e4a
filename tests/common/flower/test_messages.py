from flwr.app import Message, RecordDict

from glaucofed_common.flower.messages import assign_message_id, initialize_run


def test_reply_has_run_id_and_request_id():
    assert initialize_run(7).run_id == 7
    request = Message(RecordDict(), 5, "train")
    request_id = assign_message_id(request)
    metadata = Message(RecordDict(), reply_to=request).metadata
    assert request_id
    assert (metadata.run_id, metadata.src_node_id, metadata.reply_to_message_id) == (7, 5, request_id)
