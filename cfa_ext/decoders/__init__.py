"""The networks that turn a mosaic back into colour."""

from cfa_ext.decoders.base import Decoder
from cfa_ext.decoders.conv import ConvDecoder
from cfa_ext.decoders.linear import LinearDecoder
from cfa_ext.decoders.paper import PaperDecoder

DECODERS: dict[str, type[Decoder]] = {
    decoder.kind: decoder for decoder in (PaperDecoder, ConvDecoder, LinearDecoder)
}

__all__ = ["DECODERS", "ConvDecoder", "Decoder", "LinearDecoder", "PaperDecoder"]
