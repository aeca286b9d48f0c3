-- Defines matches_glob(pattern, text), which must agree with slots.Glob for a text that is not empty.
local byte = string.byte

local function signed(value) return value > 127 and value - 256 or value end

-- Matches value against the element of pattern at index at. Returns the index after that element, or nothing.
local function match_byte(pattern, at, value)
  local first = byte(pattern, at)
  if first == 92 and at < #pattern then return byte(pattern, at + 1) == value and at + 2 end
  if first ~= 91 then return (first == 63 or first == value) and at + 1 end
  local negated, found = byte(pattern, at + 1) == 94, false
  at = at + (negated and 2 or 1)
  while at <= #pattern and byte(pattern, at) ~= 93 do
    local low, second, third = byte(pattern, at, at + 2)
    local high = low
    if low == 92 and second then
      low, high, at = second, second, at + 1
    elseif second == 45 and third then
      high, at = third, at + 2
    end
    low, high, at = signed(low), signed(high), at + 1
    found = found or math.min(low, high) <= signed(value) and signed(value) <= math.max(low, high)
  end
  return found ~= negated and at + 1
end

local function matches_glob(pattern, text)
  local at, index, after_star, star_end = 1, 1
  while index <= #text do
    if byte(pattern, at) == 42 then
      if at == #pattern then return true end
      at = at + 1
      after_star, star_end = at, index
    else
      at, index = match_byte(pattern, at, byte(text, index)), index + 1
      if not at then
        if not after_star then return false end
        star_end = star_end + 1
        at, index = after_star, star_end
      end
    end
  end
  return not string.find(pattern, '[^*]', at)
end
