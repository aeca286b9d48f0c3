-- Sets database_tag to slots.DatabaseTag of base_slot. $TAG_TERMS has the tag of slot 0, and then what each bit of the slot
-- changes in it. Each is a number whose hexadecimal digits are indexes in $TAG_ALPHABET.
local terms, database_tag = {$TAG_TERMS}, ''
local digits = terms[1]
for i = 0, 13 do
  if bit.band(base_slot, 2 ^ i) > 0 then digits = bit.bxor(digits, terms[i + 2]) end
end
for shift = 12, 0, -4 do
  local index = bit.rshift(digits, shift) % 16 + 1
  database_tag = database_tag .. string.sub($TAG_ALPHABET, index, index)
end
