package slots

import "encoding/binary"

// crcTables[n][b] is the CRC of byte b followed by n zero bytes. Eight tables let crc16 process eight bytes per step
// with independent lookups.
var crcTables = func() (tables [8][256]uint16) {
	const polynomial = 0x1021
	for b := range 256 {
		crc := uint16(b) << 8
		for n := range tables {
			for range 8 {
				if crc&0x8000 != 0 {
					crc = crc<<1 ^ polynomial
				} else {
					crc <<= 1
				}
			}
			tables[n][b] = crc
		}
	}
	return tables
}()

// computeCRC16 returns the CRC-16/XMODEM of data, the checksum that the cluster specification names. With stopAtBrace,
// a "{" ends it with complete false, so keys without a tag need only one pass.
func computeCRC16(data []byte, stopAtBrace bool) (crc uint16, complete bool) {
	const ones = 0x0101010101010101
	t := &crcTables
	for ; len(data) >= 8; data = data[8:] {
		word := binary.BigEndian.Uint64(data)
		if braces := word ^ ones*'{'; stopAtBrace && (braces-ones)&^braces&(ones<<7) != 0 { // some byte is zero
			return 0, false
		}
		word ^= uint64(crc) << 48
		crc = t[7][byte(word>>56)] ^ t[6][byte(word>>48)] ^ t[5][byte(word>>40)] ^ t[4][byte(word>>32)] ^
			t[3][byte(word>>24)] ^ t[2][byte(word>>16)] ^ t[1][byte(word>>8)] ^ t[0][byte(word)]
	}
	for _, b := range data {
		if b == '{' && stopAtBrace {
			return 0, false
		}
		crc = crc<<8 ^ t[0][byte(crc>>8)^b]
	}
	return crc, true
}
