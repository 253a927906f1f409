import io
import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from blake3 import blake3

from tilemul._contract import json_arrays, raw
from tilemul._contract.content_id import content_id
from tilemul._contract.dtypes import BFLOAT16, DTYPES
from tilemul._contract.errors import BadFileError, InvalidRequestError
from tilemul._contract.files import FileBytes
from tilemul._contract.options import parse_options
from tilemul._contract.sparse import canonical, to_scipy
from tilemul._contract.wire import json_writer, messages, npy, query, tensors

SHAPES = [(), (0,), (5,), (3, 4), (2, 0, 3), (2, 3, 4)]


def counting(shape, dtype):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()
    assert found.flags.aligned


def saved(array, **options):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, **options)
    return file.getvalue()


def tensor_file(members, data=b""):
    text = json.dumps(members).encode()
    return len(text).to_bytes(8, "little") + text + data


@pytest.mark.parametrize("dtype", [name for name in DTYPES if name != "bfloat16"])
def test_numpy_and_safetensors_agree_with_us_both_ways(dtype):
    for shape in SHAPES:
        array = counting(shape, dtype)
        assert_same(np.load(io.BytesIO(bytes(npy.encode(array)))), array)
        assert_same(npy.decode(saved(array)), array)
        assert_same(safetensors.numpy.load(bytes(tensors.encode({"x": array})))["x"], array)
        assert_same(tensors.decode(safetensors.numpy.save({"x": array})).array("x"), array)


def test_bfloat16_travels_as_safetensors_and_is_read_from_npy():
    array = counting((2, 3), BFLOAT16)
    reply = messages.encode_reply({"result": array})
    assert reply.media_type == tensors.MEDIA_TYPE
    assert_same(messages.decode_reply(bytes(reply))["result"], array)
    assert_same(tensors.decode(safetensors.numpy.save({"x": array})).array("x"), array)
    assert_same(npy.decode(saved(array)), array)
    with pytest.raises(InvalidRequestError, match="cannot hold bfloat16"):
        npy.encode(array)


def test_contiguous_data_is_copied_in_neither_direction():
    array = counting((3, 4), "float32")
    for body in (npy.encode(array), tensors.encode({"result": array})):
        assert np.shares_memory(np.asarray(list(body)[-1]), array)
        buffer = bytearray(bytes(body))
        assert len(buffer) == body.nbytes
        assert np.shares_memory(messages.decode_reply(buffer)["result"], np.frombuffer(buffer, np.uint8))


def test_any_strides_and_byte_order_give_the_same_bytes_in_bounded_chunks(monkeypatch):
    monkeypatch.setattr(raw, "CHUNK_BYTES", 24)
    array = counting((4, 5, 9), "int32")
    for view in (array.T, array[::-1, :, ::2], array.astype(">i4"), np.broadcast_to(array[0, 0], (3, 9))):
        chunks = list(raw.chunks(view))
        assert max(map(len, chunks)) <= 24
        assert b"".join(chunks) == view.astype("<i4").tobytes()


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_in_every_version_byte_order_and_axis_order(version):
    array = counting((2, 3, 4), "float64")
    assert_same(npy.decode(saved(np.asfortranarray(array.astype(">f8")), version=version)), array)


@pytest.mark.filterwarnings("ignore:.*created on Python 2")
def test_npy_from_python_2_with_unaligned_data():
    text = b"{'descr': '<i4', 'fortran_order': False, 'shape': (1L, 2L), } \n"
    file = npy.MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text + b"\7\0\0\0\x09\0\0\0"
    assert_same(npy.decode(file), np.array([[7, 9]], "int32"))


def test_a_repeated_npy_header_is_parsed_once(monkeypatch):
    array = counting((7, 3), "int16")
    npy.decode(saved(array))
    monkeypatch.delattr(np.lib.format, "read_array_header_1_0")
    assert_same(npy.decode(saved(array + 1)), array + 1)


def test_unaligned_tensors_come_out_aligned():
    array = counting((3, 2), "float64")
    for shift in range(1, 8):
        buffer = memoryview(bytes(shift) + bytes(tensors.encode({"x": array})))[shift:]
        assert_same(tensors.decode(buffer).array("x"), array)


def test_a_true_is_always_the_byte_one():
    stray = np.array([0, 2, 255], np.uint8).view(bool)
    assert npy.decode(saved(stray)).tobytes() == b"\0\1\1"
    assert content_id(stray) == content_id(np.array([False, True, True]))


def test_a_header_made_first_places_every_tensor_aligned():
    header, offsets = tensors.header({"values": ((3,), BFLOAT16), "indices": ((3,), DTYPES["int64"])})
    buffer = bytearray(header + bytes(30))
    np.frombuffer(buffer, np.int64, 3, offsets["indices"])[:] = [4, 5, 6]
    assert offsets == {"indices": len(header), "values": len(header) + 24}
    assert len(header) % 64 == 0
    assert messages.decode_reply(buffer)["indices"].tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (saved(np.ones(4))[:-1], "truncated: float64 of shape"),
        (saved(np.ones(4))[:40], "truncated within its header"),
        (saved(np.ones(4)) * 2, "more than one array"),
        (saved(np.array([{}]), allow_pickle=True), "pickled"),
        (saved(np.ones(2, "complex64")), "complex"),
        (saved(np.ones(2, "i4,f4")), "named fields"),
        (saved(np.array(["a"])), "type is 'str"),
        (npy.header((10**6, 10**6), DTYPES["float64"]), "takes 8,000,000,000,000 bytes"),
        (npy.header((0, 2**62, 2**62), DTYPES["float64"]), "no array can have"),
        (npy.header((1,) * 33, DTYPES["int8"]) + b"\0", "33 dimensions"),
        (saved(np.zeros(2, "V2")), "type is 'void16'"),
        (saved(np.ones(4)).replace(b"(4,)", b"(4,("), "header is damaged"),
        (saved(np.ones(4)).replace(b"(4,), ", b"(-4,),"), "none negative"),
        (npy.MAGIC + b"\2\0\xff\xff\xff\xff", "header claims"),
        (npy.MAGIC + b"\x09\0\0\0\0\0", "version 9"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_npy(file, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        npy.decode(file)


ONE_BYTE = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}


@pytest.mark.parametrize(
    ("members", "data", "cause"),
    [
        ({"x": ONE_BYTE}, b"", "truncated"),
        ({"x": ONE_BYTE}, b"12", "goes on after"),
        ({"x": ONE_BYTE, "y": ONE_BYTE}, b"1", "overlap"),
        ({"x": ONE_BYTE | {"shape": [10**9, 10**9]}}, b"1", "claims U8 of shape"),
        ({"x": ONE_BYTE | {"shape": [-1, -1]}}, b"1", "none negative"),
        ({"x": ONE_BYTE | {"data_offsets": [1, 0]}}, b"1", "rising data_offsets"),
        ({"x": ONE_BYTE | {"dtype": "F8_E4M3"}}, b"1", "F8_E4M3"),
        ({"x": ONE_BYTE, "__metadata__": {"k": 1}}, b"1", "__metadata__"),
        ({"x.indptr": ONE_BYTE}, b"1", "no tensor 'x.data'"),
    ],
)
def test_bad_safetensors(members, data, cause):
    with pytest.raises(BadFileError, match=cause):
        tensors.decode(tensor_file(members, data)).matrix("x")


def sent(a, b, **options):
    body = messages.encode_request(a, b, options)
    return body, messages.decode_request(bytes(body))


def test_a_request_carries_operands_and_options():
    sparse = scipy.sparse.csr_array(np.array([[0, 2.0], [3, 0]]))
    given = parse_options({"bias": [1.5, 2], "scale": np.inf, "clamp": (0, None), "out_dtype": np.float16})
    body, request = sent(canonical(sparse), "weights", **query.given(given))
    assert set(safetensors.numpy.load(bytes(body))) == {"a.data", "a.indices", "a.indptr", "a.shape", "bias"}
    assert to_scipy(request.a).toarray().tolist() == [[0, 2], [3, 0]]
    assert request.b == "weights"
    options = parse_options(request.options)
    assert options.bias.tolist() == [1.5, 2]
    assert (options.scale, options.clamp, options.out_dtype) == (np.inf, (0, None), "float16")


def test_an_array_on_both_sides_travels_once_and_uncopied():
    x, stack = counting((5, 3), "float32"), counting((2, 5, 3), "float32")
    for a, b in ((x.T, x), (x, x.T), (x, x), (stack.mT, stack)):
        body, request = sent(a, b)
        assert [array.flags.c_contiguous for array in body.arrays] == [True]
        assert_same(request.a, a)
        assert_same(request.b, b)
        assert request.options == {}
    assert len(sent(x[:3], x[1:4])[0].arrays) == 2


def test_a_file_travels_unread():
    file = FileBytes(np.frombuffer(b"1,2\n3,4\n", np.uint8))
    body, request = sent(file, file)
    assert len(body.arrays) == 1
    assert request.a.data.tobytes() == request.b.data.tobytes() == b"1,2\n3,4\n"


def test_a_plain_file_is_not_a_request():
    assert messages.decode_request(safetensors.numpy.save({"weights": np.ones(2)})) is None
    assert messages.decode_request(saved(np.ones(2))) is None


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        (["a", "b", "bais"], "{}", "unknown tensor 'bais'"),
        (["a", "b"], '{"b": "weights"}', "'b' is given twice"),
        (["a", "b", "bias"], '{"bias": 1}', "'bias' is given twice"),
        (["a"], '{"b": [[1]]}', "must be a stored name"),
        (["a"], '{"b": {"tensor": "a", "transposed": true}}', "for a matrix in the body"),
        (["a", "b.file"], "{}", "vector of U8"),
        (["a", "b"], "[]", "must be a JSON object"),
        (["a", "b"], "{", "not valid JSON"),
    ],
)
def test_bad_request(names, options, cause):
    body = safetensors.numpy.save({name: np.ones(2) for name in names}, {"options": options})
    with pytest.raises(InvalidRequestError, match=cause):
        messages.decode_request(body)


def test_options_survive_a_query_string():
    options = {"b": "2024", "clamp": (0, None), "scale": -np.inf, "bias": np.array([1.5]), "largest": False}
    encoded = query.encode(options | {"kernel": "avx2", "top_k": None})
    assert encoded == {
        "b": "2024",
        "clamp": "[0,null]",
        "scale": "-Infinity",
        "bias": "[1.5]",
        "largest": "false",
        "kernel": "avx2",
    }
    assert query.decode(encoded.items()) == options | {"clamp": [0, None], "bias": [1.5], "kernel": "avx2"}
    with pytest.raises(InvalidRequestError, match="more than once"):
        query.decode([("clamp", "0"), ("clamp", "1")])
    with pytest.raises(InvalidRequestError, match="option 'clamp' is not valid JSON"):
        query.decode([("clamp", "[0,")])


def test_json_spells_out_non_finite_values():
    text = b"".join(json_writer.json_pieces({"result": np.array([[np.nan, np.inf, -np.inf, 0.5]], BFLOAT16)}))
    assert text == b'{"shape":[1,4],"dtype":"bfloat16","data":[["NaN","Infinity","-Infinity",0.5]]}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[" * 100_000, "deeper than 40"),
        ('{"a":' * 41 + "1" + "}" * 41, "deeper than 40"),
        ('{"a": 1, "a": 2}', "'a' more than once"),
        ("[1e999]", "out of range"),
        ("[" + "9" * 5000 + "]", "out of range"),
        ("[1,\n2,]", "comma.* at line 2"),
        (b"[\xff]", "not UTF-8"),
    ],
    ids=range(7),
)
def test_bad_json(text, cause):
    with pytest.raises(BadFileError, match=cause):
        json_arrays.loads(text)


def test_brackets_in_strings_are_not_nesting():
    assert json_arrays.loads(json.dumps(['\\"' + "[" * 99])) == ['\\"' + "[" * 99]


def test_an_id_is_the_hash_of_type_shape_and_values_alone():
    array = counting((2, 3), "int16")
    expected = "b3:" + blake3(b"tilemul-1 dense int16 2,3\n" + array.tobytes()).hexdigest()
    assert {content_id(same) for same in (array, np.asfortranarray(array), array.astype(">i2"))} == {expected}
    others = [array.reshape(3, 2), array.view("uint16"), array.view(BFLOAT16), array.view("float16")]
    assert len({expected, *map(content_id, others)}) == 5
    sparse = {content_id(canonical(scipy.sparse.coo_array(array).asformat(form))) for form in ("csc", "lil")}
    assert len(sparse - {expected}) == len(sparse) == 1


def test_the_wire_needs_no_scipy():
    code = "import sys, tilemul._contract.wire.messages; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
