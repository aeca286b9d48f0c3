-- Returns the slot of key. A hash tag has the slot of its keys.
local function slot(key)
  local tag = string.match(key, '^[^{]*{([^}]+)}') or key
  local crc = 0
  for i = 1, #tag do
    crc = bit.bxor(crc, string.byte(tag, i) * 256)
    for _ = 1, 8 do
      crc = crc < 32768 and crc * 2 or bit.bxor(crc * 2, 69665)
    end
  end
  return crc % 16384
end
