-- Initializes a run in a namespace: takes prefix from the guard key, converts keys to client names, and sets
-- names to a table from any client name to its stored name.
--
-- The binary digits of the fraction forwarded mark the keys that the script only passes to commands. Those keep
-- their stored names.
local count = #keys
local tag = string.match(keys[count], '^[^}]*}')
keys[count] = nil
for i = 1, count - 1 do
  forwarded = forwarded * 2
  if forwarded >= 1 then
    forwarded = forwarded - 1
  else
    local name = string.sub(keys[i], #tag + 1)
    known[name] = keys[i]
    keys[i] = name
  end
end
prefix = tag
names = setmetatable(known, {__index = function(known, key)
  if type(key) ~= 'string' then $NON_STRING_KEY end
  local stored = tag .. key
  known[key] = stored
  return stored
end})
