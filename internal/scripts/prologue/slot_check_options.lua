-- The part of slot_check.lua for a command whose options select keys.
local function check_options(finder)
  local operand_counts = {limit = 2, get = 1, by = 1}
  if finder ~= 'sort' then operand_counts = {block = 1, count = 1, group = 2, auth = 1, auth2 = 2} end
  local i, store_index = ({sort = 3, geo = 6, streams = 2, migrate = 7})[finder]
  while i < #call do
    local option = string.lower(string.match(tostring(call[i]), '^%Z*'))
    if finder == 'geo' then
      if option == 'store' or option == 'storedist' then store_index, i = i + 1, i + 1 end
    elseif finder == 'sort' and option == 'store' then
      store_index = i + 1
    elseif finder == 'streams' and option == 'streams' or finder == 'migrate' and option == 'keys' then
      check_keys(i + 1, finder == 'streams' and (i + #call) / 2 or #call, 1)
      break
    else
      i = i + (operand_counts[option] or 0)
    end
    i = i + 1
  end
  if store_index then check_keys(store_index, store_index, 1) end
end
